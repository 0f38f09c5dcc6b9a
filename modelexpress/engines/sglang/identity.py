"""Derives the source identity from SGLang's resolved settings. A missing field is an error."""

import functools
import os
import re
from collections.abc import Iterator
from typing import Any

import msgspec
import sglang
from sglang.srt import runtime_context
from sglang.srt.arg_groups.fields import disagg, exec_, lora, mm, model, parallel, spec
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata

from modelexpress.engines.identity import engine_identity, refuse_unshareable
from modelexpress.engines.sglang import fields, private
from modelexpress.engines.sglang.storage import Storage
from modelexpress.errors import IdentityError
from modelexpress.identity.source import Framework, SourceIdentity, short_digest
from modelexpress.identity.values import config_digest


def source_identity(load_config: Any, model_config: Any, storage: Storage) -> SourceIdentity:
    try:
        # A draft is built under narrowed sizes, so the replica's own come from its arguments.
        launched = runtime_context.get_server_args()
        settings = {**_settings(load_config, model_config), **storage.file_choice}
        return engine_identity(
            Framework.SGLANG,
            sglang.__version__,
            checkpoint=(storage.model_name, storage.revision()),
            sizes=(launched.tp_size, launched.pp_size, runtime_context.get_parallel().moe_ep_size),
            dtype=model_config.dtype,
            quantization=model_config.quantization,
            settings=settings,
        )
    except AttributeError as error:
        raise IdentityError(f"SGLang {sglang.__version__} lacks a field that the identity needs: {error}") from None


def worker_rank() -> int:
    """`pp_rank * tp + tp_rank`. Each of the `dp_size` whole replicas is a world of its own."""
    return int(runtime_context.get_parallel().launch_world_rank)


def describe_shard() -> str:
    at = runtime_context.get_parallel()
    axes = ("pp", "tp", "attn_dp", "attn_cp", "moe_dp", "moe_ep")
    parts = [(axis, getattr(at, f"{axis}_rank"), getattr(at, f"{axis}_size")) for axis in axes]
    return ", ".join(f"{axis} {rank}/{size}" for axis, rank, size in parts if size > 1) or "whole model"


def _settings(load_config: Any, model_config: Any) -> dict[str, object]:
    # SGLang notes --context-length there. Where it sizes a table, the layout shows it.
    hf_config = {name: value for name, value in model_config.hf_config.to_dict().items() if name != "context_len"}
    settings: dict[str, object] = {"hf_config": config_digest(hf_config)}
    for path, effects in (fields.NAMESPACES | (fields.DRAFT if model_config.is_draft_model else {})).items():
        if unknown := unclassified(path, effects):
            raise IdentityError(f"SGLang has {path} settings whose effect we do not know: {sorted(unknown)}")
        forbidding = _changed(path, effects.forbids_sharing)
        refuse_unshareable(f"{name} moves weights or keeps them off the device" for name, _ in forbidding)
        settings.update(_changed(path, effects.changes_bytes))
    settings |= {name.lower(): value for name, value in os.environ.items() if fields.ENVIRONMENT.fullmatch(name)}
    if model_config.is_draft_model:
        scoped = runtime_context.get_parallel()
        return settings | {"role": "draft", "draft.index": load_config.draft_model_idx, "draft.tp": scoped.tp_size}
    # The setting may name a file, and the map decides which experts each rank's slots hold.
    if placed := get_global_expert_location_metadata():
        settings["expert_map"] = short_digest(str(placed.physical_to_logical_map_cpu.tolist()))
    return settings


def unclassified(path: str, effects: fields.Effects) -> set[str]:
    if effects.nothing is None:
        return set()
    return _defaults(path).keys() - {name.rstrip("!") for names in effects for name in str(names).split()}


def changed_settings(path: str) -> Iterator[tuple[str, object]]:
    return _changed(path, " ".join(_defaults(path)))


def _changed(path: str, names: str) -> Iterator[tuple[str, object]]:
    """Leaves out values that equal SGLang's declared default. Its version is in the id, so no meaning is lost."""
    first, *rest = path.split(".")
    resolved = functools.reduce(getattr, rest, getattr(runtime_context, f"get_{first}")())
    for name in (name.rstrip("!") for name in names.split() if _is_1_0() or not name.endswith("!")):
        value, default = getattr(resolved, name), _defaults(path)[name]
        # A flag that was left open is resolved to False.
        if value != default and not (default is None and value is False):
            yield name, value


@functools.cache
def _defaults(path: str) -> dict[str, object]:
    for module in (disagg, exec_, lora, mm, model, parallel, spec):
        for group in vars(module).values():
            if isinstance(group, type) and vars(group).get(private.SETTINGS_NAMESPACE.name) == path:
                return {field.name: field.default for field in msgspec.structs.fields(group)}
    raise AttributeError(f"the namespace {path}")


def _is_1_0() -> bool:
    release = tuple(map(int, re.findall(r"\d+", sglang.__version__)[:3]))
    if release[:2] != (1, 0) and not (0, 5, 23) <= release < (0, 6):
        raise IdentityError(
            f"SGLang {sglang.__version__} may have settings that change weights and that we do not know. "
            "Use SGLang 1.0 or 0.5.23, or a newer modelexpress."
        )
    return release >= (1, 0)
