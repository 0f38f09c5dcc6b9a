"""Reads a `vllm serve` command line with vLLM's own parser, without starting an engine."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from pydantic import ValidationError
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from modelexpress.engines.vllm.identity.derive import source_identity, topology_of
from modelexpress.engines.vllm.load.storage import Storage, apply_model_uri
from modelexpress.errors import SettingsError
from modelexpress.identity.source import SourceIdentity
from modelexpress.identity.topology import Topology
from modelexpress.settings import StorageSettings

_SIZES = ("tensor", "pipeline", "data", "prefill_context", "decode_context")


class _Parser(FlexibleArgumentParser):  # type: ignore[misc]
    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"vLLM rejects the flags: {message}. See `vllm serve --help`.")


def parse(model: str, flags: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="vllm")
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    try:
        args: argparse.Namespace = parser.parse_args(["serve", model, *flags])
    except (OSError, ValueError) as error:
        raise SettingsError(str(error)) from None
    args.model = args.model_tag or args.model
    for kind in _SIZES:
        size = getattr(args, f"{kind}_parallel_size")
        if size <= 0:
            raise SettingsError(f"--{kind.replace('_', '-')}-parallel-size must be 1 or more, not {size}")
    if args.load_format not in ("auto", "modelexpress", "mx"):
        raise SettingsError(
            f"with --load-format {args.load_format}, vLLM does not use peers. "
            "Leave it out, and name the loader for storage in MX_STORAGE_FORMAT."
        )
    args.load_format = "modelexpress"
    return args


def engine_config(args: argparse.Namespace) -> Any:
    try:
        engine_args = AsyncEngineArgs.from_cli_args(args)
        return engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER, headless=args.headless)
    except ValidationError as invalid:
        causes = (" ".join([*map(str, error["loc"]), error["msg"]]) for error in invalid.errors())
        raise SettingsError(f"vLLM rejects this model or these flags: {'; '.join(causes)}") from None
    # vLLM and transformers validate with all of these.
    except (ValueError, TypeError, OSError, RuntimeError, AssertionError, ImportError) as error:
        raise SettingsError(f"vLLM rejects this model or these flags: {error}") from None


def resolve(config: Any) -> tuple[SourceIdentity, Topology]:
    """What the workers of an engine with this config publish."""
    settings, model_config = StorageSettings(), config.model_config
    apply_model_uri(config, model_config, settings)
    storage = Storage(config.load_config, model_config, settings, config)
    return source_identity(config, model_config, storage), topology_of(config, model_config)
