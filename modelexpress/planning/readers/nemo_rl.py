"""NeMo-RL. It starts each of vLLM's dp ranks as an engine of its own, and ties them together through VLLM_DP_*."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from modelexpress.errors import SettingsError
from modelexpress.planning.layout import Plan, Rank
from modelexpress.planning.options import Options, Vocabulary, divide
from modelexpress.planning.readers import sglang, vllm
from modelexpress.planning.readers.nemo_config import Config

_SECTIONS = ("policy.generation", "generation")
_EP, _ASYNC = "expert_parallel_size", "async_engine"
_NODES, _PER_NODE = "num_nodes", "gpus_per_node"
_ASSUMED_NODE = 8  # NeMo-RL numbers the engines of a node as if every node had this many GPUs.


def from_command(words: Sequence[str]) -> Plan:
    # What comes before the script belongs to uv or python.
    script = next((n for n, word in enumerate(words) if re.fullmatch(r"[^=]*run_\w+\.py", word)), 0)
    words = words[script:]
    flags = Options(Vocabulary(values=["config"]))
    flags.read_flags(words)
    config = Config(Path(flags.text("config")) if "config" in flags else None, words)
    section = _section(config, flags)
    backend = config.get(f"{section}.backend") or "vllm"
    if backend not in ("vllm", "sglang"):
        raise SettingsError(f"{section}.backend is {backend!r}, and only vllm and sglang can be planned")
    for parent, key in [(section, f"{backend}_cfg"), ("", "cluster")]:
        name = f"{parent}.{key}".lstrip(".")
        if key in (config.keys(parent) or []) and config.keys(name) is None:
            raise SettingsError(f"{name} is empty, which also erases what it inherits. Fill it in, or remove it.")
    plan = _vllm(config, section) if backend == "vllm" else _sglang(config, section)
    notes = [] if "config" in flags else ["No --config was given, so each size that is not overridden is 1."]
    return replace(plan, notes=(*notes, *config.notes, *plan.notes))


def _section(config: Config, flags: Options) -> str:
    present = [section for section in _SECTIONS if config.keys(section) is not None]
    if not present and "config" in flags:
        raise SettingsError(
            f"{flags.text('config')} has no `policy.generation` or `generation`, so it starts no engine"
        )
    if len(present) == 2 and any(key.removeprefix("policy.").startswith("generation.") for key in config.overridden):
        raise SettingsError("both `policy.generation` and `generation` are set. Override the one that the config has.")
    return (present or _SECTIONS)[0]


def _read(config: Config, section: str, wanted: Vocabulary | list[str]) -> Options:
    """Resolves only the wanted keys. The others are passed on empty, to be checked for misspellings."""
    vocabulary = wanted if isinstance(wanted, Vocabulary) else Vocabulary(values=wanted)
    options, names = Options(vocabulary, section=section), vocabulary.names()
    given = {key: config.get(f"{section}.{key}") if key in names else None for key in config.keys(section) or []}
    options.read_mapping(given, f"{section}.{{}}")
    if not section.endswith(".resources"):  # There, null is the usual way to say "one node".
        config.notes += options.notes
    options.notes.clear()
    return options


def _vllm(config: Config, section: str) -> Plan:
    own = _read(config, f"{section}.vllm_cfg", [vllm.TP, vllm.PP, _EP, _ASYNC, "enforce_eager", "precision"])
    tp, pp, ep = map(own.size, (vllm.TP, vllm.PP, _EP))
    dp = own.divide(_EP, vllm.TP) if ep > 1 else 1
    options = _extra_arguments(config, f"{section}.vllm_kwargs")
    _check_async(own, dp, options.notes)

    options.set(vllm.TP, tp, own.label(vllm.TP))
    options.set(vllm.DP, dp, f"the dp that {own.label(_EP)} gives")
    if pp > 1:
        options.set(vllm.PP, pp, own.label(vllm.PP))
    if ep > 1:
        options.set(vllm.EP, True, own.label(_EP))
    if own.switch("enforce_eager"):
        options.set("enforce_eager", True)
    if precision := own.text("precision"):
        options.set("quantization" if precision == "fp8" else "dtype", precision)
    if tp * pp * dp > 1:
        options.set("distributed_executor_backend", "ray" if tp * pp > 1 else "uni")
    options.set("enable_sleep_mode", True)
    options.set("model", config.get("policy.model_name") or config.get(f"{section}.model_name") or "")
    if dp > 1:
        options.notes.append("VLLM_DP_MASTER_IP and VLLM_DP_MASTER_PORT are chosen at run time, by each replica.")

    replicas = None
    if gpus := _generation_gpus(config, section):
        replicas = divide(*gpus, tp * pp * dp, own.shown(_EP if dp > 1 else vllm.TP, vllm.PP))
    plan = vllm.resolve(options, dp_in_environment=True)

    def with_local_rank(rank: Rank) -> Rank:
        # An engine of one GPU sees only that GPU, as device 0.
        local = rank.coordinates["dp"] * tp * pp % _ASSUMED_NODE // (tp * pp) if tp * pp > 1 else 0
        return replace(rank, environment={**rank.environment, "VLLM_DP_RANK_LOCAL": str(local)})

    return replace(plan, replicas=replicas, ranks=tuple(map(with_local_rank, plan.ranks)) if dp > 1 else plan.ranks)


def _extra_arguments(config: Config, section: str) -> Options:
    options = _read(config, section, vllm.VOCABULARY)
    for name in (vllm.TP, vllm.PP, vllm.EP, vllm.DP, vllm.PCP):
        if name in options and (name not in (vllm.DP, vllm.PCP) or options.size(name) > 1):
            raise SettingsError(
                f"{options.label(name)} conflicts with vllm_cfg, by whose sizes NeMo-RL gives out GPUs. Remove it."
            )
    return options


def _check_async(own: Options, dp: int, notes: list[str]) -> None:
    if own.size(vllm.PP) > 1 and not own.switch(_ASYNC):
        problem = f"{own.shown(vllm.PP)} needs {own.label(_ASYNC)}=true"
        if _ASYNC in own:
            raise SettingsError(problem)
        notes.append(f"{problem}.")
    # Not an error, because published launch commands combine the two.
    if dp > 1 and own.switch(_ASYNC):
        notes.append(f"NeMo-RL may refuse to start: with ep above tp, it wants {own.label(_ASYNC)}=false.")


def _generation_gpus(config: Config, section: str) -> tuple[int, str] | None:
    """How many GPUs generate, and the keys that say so. None if the config describes no cluster."""
    cluster = _read(config, "cluster", [_NODES, _PER_NODE])
    gpus, text = cluster.product(_NODES, _PER_NODE), cluster.shown(_NODES, _PER_NODE)
    if not _read(config, f"{section}.colocated", ["enabled"]).switch("enabled", default=True):
        own = _read(config, f"{section}.colocated.resources", [_NODES, _PER_NODE])
        for name in [_PER_NODE, _NODES] if cluster.size(_NODES) > 1 else [_PER_NODE]:
            if name not in own:
                raise SettingsError(f"{section}.colocated.enabled=false needs {own.label(name)}")
        if _PER_NODE in cluster and own.product(_NODES, _PER_NODE) >= gpus:
            raise SettingsError(f"{own.shown(_NODES, _PER_NODE)} leaves none of {text} for training")
        return own.product(_NODES, _PER_NODE), own.shown(_NODES, _PER_NODE)
    if _PER_NODE not in cluster:
        return None
    if config.keys("env.reward_model.resources") is None:
        return gpus, text
    # A reward model takes whole nodes, or part of the only one.
    reward = _read(config, "env.reward_model.resources", [_NODES, _PER_NODE])
    name, each = (_NODES, cluster.size(_PER_NODE)) if cluster.size(_NODES) > 1 else (_PER_NODE, 1)
    if reward.size(name) * each >= gpus:
        raise SettingsError(f"{reward.shown(name)} leaves none of {text} for generation")
    return gpus - reward.size(name) * each, f"{text} less {reward.shown(name)}"


def _sglang(config: Config, section: str) -> Plan:
    sizes = [sglang.TP, sglang.PP, sglang.DP, sglang.EP]
    own = _read(config, f"{section}.sglang_cfg", [*sizes, "model_path"])
    server = _read(
        config, f"{section}.sglang_cfg.sglang_server_config", ["num_gpus", "num_gpus_per_engine", "needs_offload"]
    )
    options = Options(sglang.VOCABULARY)
    for name in sizes:
        options.set(name, own.size(name), own.label(name))
    options.set("model_path", own.text("model_path") or config.get("policy.model_name") or "")
    options.set("enable_memory_saver", server.switch("needs_offload"))

    per_engine, text = own.product(sglang.TP, sglang.PP), own.shown(sglang.TP, sglang.PP)
    if server.size("num_gpus_per_engine", per_engine) != per_engine:
        raise SettingsError(f"{text} must equal {server.shown('num_gpus_per_engine')}")
    replicas = None
    if "num_gpus" in server:
        replicas = divide(server.size("num_gpus"), server.shown("num_gpus"), per_engine, text)
    return replace(sglang.resolve(options), replicas=replicas)
