"""Lets vLLM start from only a model's name while the Hub cannot be reached."""

import functools
import json
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.engine import arg_utils
from vllm.transformers_utils import config

from modelexpress.engines.patching import Arguments, install
from modelexpress.engines.vllm import private
from modelexpress.files.locate import locate
from modelexpress.files.small import HEADERS
from modelexpress.settings.fields import OUR_FORMATS


def install_hooks() -> None:
    if isinstance(arg_utils.get_model_path, functools.partial) or envs.VLLM_USE_MODELSCOPE:
        return
    # With HF_HUB_OFFLINE vLLM looks in the cache at once, in the very call that has loaded this plugin.
    arg_utils.get_model_path = functools.partial(_offline_path, arg_utils.get_model_path)
    install(arg_utils.EngineArgs, {"create_engine_config": (_locate_all, _attach_adapters)})
    read = private.READ_HEADERS.of(config)
    setattr(config, private.READ_HEADERS.name, functools.partial(_headers, read))


def _offline_path(get_model_path: Any, model: str, revision: str | None = None) -> Any:
    return get_model_path(locate(str(model), revision), revision)


def _locate_all(arguments: Arguments) -> None:
    """vLLM would otherwise try the Hub for each file, and for minutes in all."""
    args = arguments["self"]
    if args.load_format not in OUR_FORMATS:
        return
    given, args.model = args.model, locate(args.model, args.revision, args.download_dir)
    if args.model != given:
        args.served_model_name = args.served_model_name or given
    if args.tokenizer:
        args.tokenizer = locate(args.tokenizer, args.tokenizer_revision or args.revision, args.download_dir)
    if isinstance(draft := args.speculative_config, dict) and "/" in (draft.get("model") or ""):
        args.speculative_config = draft | {"model": locate(draft["model"], draft.get("revision"), args.download_dir)}


def _attach_adapters(arguments: Arguments) -> None:
    args = arguments["self"]
    if args.load_format in OUR_FORMATS and args.enable_lora and envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING:
        from modelexpress.engines.vllm.files import adapters

        adapters.install_hooks()


def _headers(read: Any, local_dir: Path) -> Any:
    saved_headers = local_dir / HEADERS
    return read(local_dir) or (json.loads(saved_headers.read_bytes()) if saved_headers.is_file() else {})
