"""Groups of rollout engines. vime is a fork of slime, and the two describe them alike."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from modelexpress.errors import SettingsError
from modelexpress.planning.layout import Plan
from modelexpress.planning.options import Options, Vocabulary, divide, whole_number
from modelexpress.planning.sources import read_yaml

PER_ENGINE = "rollout_num_gpus_per_engine"
_TOTAL, _PREFILL, _PER_NODE = "rollout_num_gpus", "prefill_num_servers", "num_gpus_per_node"
_ACTOR_NODES, _ACTOR_GPUS = "actor_num_nodes", "actor_num_gpus_per_node"
_ADDRESSES = "rollout_external_engine_addrs"
_WORKER_TYPES = ("regular", "prefill", "decode", "encoder", "placeholder")
_GROUP_KEYS = ("worker_type", "num_gpus", "num_gpus_per_engine", "overrides")


@dataclass(frozen=True)
class Group:
    """Engines that are alike. Each `_text` names the options that a number came from."""

    name: str
    per_engine: int
    per_engine_text: str
    gpus: int | None
    gpus_text: str
    model: str
    overrides: object = field(default_factory=dict)
    where: str = "{}"

    def options(self, vocabulary: Vocabulary, prefix: str, words: Sequence[str]) -> Options:
        options = Options(vocabulary, prefix)
        options.read_flags(words)
        options.drop("nnodes")
        options.read_mapping(self.overrides, self.where)
        return options

    def set_tp(self, options: Options, tp: str, *others: str) -> None:
        """tp takes the GPUs that the other sizes leave."""
        if tp not in options:
            size = divide(self.per_engine, self.per_engine_text, options.product(*others), options.shown(*others))
            options.set(tp, size, f"the tp that {self.per_engine_text} gives")
        elif options.product(tp, *others) != self.per_engine:
            raise SettingsError(f"{options.shown(tp, *others)} must equal {self.per_engine_text}")


class Rollout:
    def __init__(self, engine: str, words: Sequence[str]) -> None:
        self._engine, self._config = engine, f"{engine}_config"
        vocabulary = Vocabulary(
            sizes=[PER_ENGINE, _TOTAL, _PREFILL, _PER_NODE, _ACTOR_NODES, _ACTOR_GPUS],
            switches=[
                "colocate",
                "offload",
                "offload_rollout",
                "release_train",
                "debug_rollout_only",
                "rollout_external",
            ],
            values=[self._config, _ADDRESSES, "hf_checkpoint"],
        )
        self.options = options = Options(vocabulary)
        options.read_flags(words)
        for name in vocabulary.sizes:
            options.size(name)
        self._external = [name for name in (_ADDRESSES, "rollout_external") if name in options][:1]
        chosen = [options.label(name) for name in (self._config, _PREFILL, *self._external) if name in options]
        if len(chosen) > 1:
            raise SettingsError(f"{' and '.join(chosen)} exclude one another. Keep one of them.")

    @property
    def offloads(self) -> bool:
        """Whether the engines give up their memory while the trainer runs."""
        switch = self.options.switch
        if switch("debug_rollout_only"):
            return False
        forced = switch("offload") or (switch("colocate") and switch("release_train"))
        return forced or switch("offload_rollout", default=switch("colocate"))

    def set_nodes(self, group: Group, options: Options) -> None:
        per_node = self.options.size(_PER_NODE, 8)
        if group.per_engine > per_node and group.per_engine % per_node:
            options.notes.append(f"{group.per_engine_text} is not a whole number of nodes. Set --num-gpus-per-node.")
        elif group.per_engine > per_node:
            options.set("nnodes", group.per_engine // per_node)

    def plan(self, plan_of: Callable[[Group], Plan]) -> Plan:
        notes = list(self.options.notes)
        if self._external:
            notes.append("External engines keep the layout that they were started with. Plan their own command too.")
        plans = []
        for group in self._groups():
            one = plan_of(group)
            replicas = group.gpus and divide(group.gpus, group.gpus_text, group.per_engine, group.per_engine_text)
            plans.append(replace(one, name=group.name, replicas=replicas, notes=(*notes, *one.notes)))
        return replace(plans[0], groups=tuple(plans) if len(plans) > 1 else ())

    def _groups(self) -> list[Group]:
        options, total = self.options, None
        total_text = options.shown(_TOTAL)
        if _TOTAL in options:
            total = options.size(_TOTAL)
        elif options.switch("colocate") and not self._external:
            options.set(_ACTOR_GPUS, options.size(_ACTOR_GPUS, 8))
            total, total_text = options.product(_ACTOR_NODES, _ACTOR_GPUS), options.shown(_ACTOR_NODES, _ACTOR_GPUS)
        model = options.text("hf_checkpoint")
        base = Group("", options.size(PER_ENGINE), options.shown(PER_ENGINE), total, total_text, model)
        if self._config in options:
            return self._from_file(base)
        if _PREFILL not in options:
            return [base]
        prefill = options.product(_PREFILL, PER_ENGINE)
        if total is not None and prefill >= total:
            raise SettingsError(f"{options.shown(_PREFILL, PER_ENGINE)} leaves none of {total_text} for decoding")
        return [
            replace(base, name="prefill", gpus=prefill),
            replace(base, name="decode", gpus=total and total - prefill),
        ]

    def _from_file(self, base: Group) -> list[Group]:
        path = Path(self.options.text(self._config))
        models = read_yaml(path, self.options.label(self._config)).get(self._engine)
        groups = [
            typed
            for index, model in enumerate(_entries(models, f"`{self._engine}` in {path}"))
            for typed in _groups_of_model(model, f"{self._engine}[{index}]", path, base)
        ]
        total = sum(group.gpus or 0 for _, group in groups)
        if base.gpus not in (None, total):
            raise SettingsError(f"the num_gpus in {path} add up to {total}, and must equal {base.gpus_text}")
        if engines := [group for kind, group in groups if kind != "placeholder"]:
            return engines
        raise SettingsError(f"{path} has only placeholder groups, so there is no engine to plan")


def _groups_of_model(model: Mapping[str, Any], key: str, path: Path, base: Group) -> Iterator[tuple[str, Group]]:
    def inherit(outer: Group, entry: Mapping[str, Any], at: str) -> Group:
        if entry.get("num_gpus_per_engine") is None:
            return outer
        label = f"{at}.num_gpus_per_engine in {path}"
        size = whole_number(label, entry["num_gpus_per_engine"])
        return replace(outer, per_engine=size, per_engine_text=f"{label} ({size})")

    shared = replace(inherit(base, model, key), model=str(model.get("model_path") or base.model))
    entries = model.get("server_groups") or model.get("engine_groups")
    for index, entry in enumerate(_entries(entries, f"{key}.server_groups in {path}")):
        at, kind = f"{key}.server_groups[{index}]", entry.get("worker_type")
        if unknown := [name for name in entry if name not in _GROUP_KEYS]:
            raise SettingsError(f"{at} in {path} has the key {unknown[0]!r}. A group takes {', '.join(_GROUP_KEYS)}.")
        if kind not in _WORKER_TYPES:
            raise SettingsError(f"{at}.worker_type in {path} must be one of {', '.join(_WORKER_TYPES)}, not {kind!r}")
        gpus = whole_number(f"{at}.num_gpus in {path}", entry.get("num_gpus"))
        group = replace(
            inherit(shared, entry, at),
            name=f"{model.get('name', key)} {kind}",
            gpus=gpus,
            gpus_text=f"{at}.num_gpus in {path} ({gpus})",
            overrides=entry.get("overrides") or {},
            where=f"{{}} in {at}.overrides of {path}",
        )
        if isinstance(group.overrides, dict) and group.overrides.get("model_path"):
            group = replace(group, model=str(group.overrides["model_path"]))
        yield kind, group


def _entries(value: object, label: str) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not value or not all(isinstance(entry, dict) for entry in value):
        raise SettingsError(f"{label} must be a list of one or more entries, each of `name: value` lines")
    return value
