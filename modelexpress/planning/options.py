"""A launcher's settings. Each remembers how the user spelt it, so that an error can name it."""

import difflib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from modelexpress.errors import SettingsError

# Each rank is listed, so a mistyped size must not fill the memory.
MOST = 65_536
_SWITCH = re.compile(r"--(enable|disable|no|trust|enforce|skip|async|headless)\b")
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def whole_number(label: str, value: object, least: int = 1) -> int:
    """Takes 4, "4" and 4.0, which is what a division in a config gives."""
    match = re.fullmatch(r"\+?([0-9]{1,9})(\.0)?", str(value).strip())
    if not match or not least <= int(match[1]) <= MOST:
        raise SettingsError(f"{label} must be a whole number from {least} to {MOST}, not {value!r}")
    return int(match[1])


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    """The options that bear on a layout. Each entry is a name and then its aliases."""

    sizes: Sequence[str] = ()
    switches: Sequence[str] = ()
    values: Sequence[str] = ()
    # Another program's spellings, with their remedies. Ignoring one would plan a layout that nobody meant.
    foreign: Mapping[str, str] = field(default_factory=dict)
    abbreviates: bool = False

    def names(self) -> dict[str, str]:
        entries = [entry.split() for entry in (*self.sizes, *self.switches, *self.values)]
        return {alias: entry[0] for entry in entries for alias in entry}


class Options:
    """Later settings replace earlier ones, and those outside the vocabulary are ignored."""

    def __init__(self, vocabulary: Vocabulary, prefix: str = "", section: str = "") -> None:
        """Flags start with `prefix`. Or the options are the keys of a config's `section`."""
        self._section = section
        self.notes: list[str] = []
        self._vocabulary, self._prefix, self._names = vocabulary, prefix, vocabulary.names()
        self._switches = {entry.split()[0] for entry in vocabulary.switches}
        self._given: dict[str, tuple[str, object]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def set(self, name: str, value: object, label: str = "") -> None:
        self._given[name] = (label or self.label(name), value)

    def drop(self, name: str) -> None:
        self._given.pop(name, None)

    def read_flags(self, words: Sequence[str]) -> list[str]:
        """Returns the words that belong to no flag."""
        loose, rest = [], list(reversed(words))
        while rest:
            word = rest.pop()
            if not _is_flag(word):
                loose.append(word)
                continue
            label, equals, attached = word.partition("=")
            name, is_on = self._resolve_flag(label)
            value: object = attached
            if not equals and name in self._switches:
                value = is_on
            elif not name and _SWITCH.match(label) and rest and rest[-1].lower() not in _TRUTH:
                continue  # The next word may be the model.
            elif not equals and rest and not _is_flag(rest[-1]):
                value = rest.pop()
            elif not equals and name:
                raise SettingsError(f"{label} needs a value")
            if name:
                self.set(name, value, label)
        return loose

    def read_mapping(self, values: object, where: str) -> None:
        """`where` is a pattern for the labels, such as "{} in serve.yaml"."""
        if not isinstance(values, Mapping):
            raise SettingsError(f"expected `name: value` lines for {where.replace('{}', 'the options', 1)}")
        for key in values:
            label = where.replace("{}", str(key), 1)
            name, is_on = self._resolve(str(key), label)
            if name and values[key] is None:
                self.notes.append(f"{label} is empty, so it was ignored.")
            elif name:
                self.set(name, values[key], label)
                if not is_on:
                    self.set(name, not self.switch(name))

    def _resolve_flag(self, flag: str) -> tuple[str | None, bool]:
        match = re.fullmatch(rf"-+(no-)?{self._prefix}(.+)", flag.replace("_", "-"))
        return self._resolve((match[1] or "") + match[2], flag) if match else (None, True)

    def _resolve(self, key: str, label: str) -> tuple[str | None, bool]:
        """The option that `key` names, and False if it is a switch's negative form."""
        key, dot, member = key.replace("-", "_").partition(".")
        if key in self._names:
            return self._names[key] + dot + member, True
        # vLLM 0.35 also pairs each --enable-x with --disable-x and --no-disable-x.
        if (positive := self._names.get(re.sub("^disable_", "enable_", key.removeprefix("no_")))) in self._switches:
            return positive, key.startswith("no_disable_")
        if key in self._vocabulary.foreign:
            remedy = self._vocabulary.foreign[key].replace("--", f"--{self._prefix}")
            raise SettingsError(f"this engine has no option {label}. {remedy}")
        # A short alias has no abbreviations: vLLM's -dc is not -dcp.
        longer = {name for alias, name in self._names.items() if len(alias) > 3 and alias.startswith(key)}
        if self._vocabulary.abbreviates and len(key) > 1 and len(longer) == 1:
            return longer.pop(), True
        for near in difflib.get_close_matches(key.lower(), self._names, n=1, cutoff=0.92):
            self.notes.append(f"{label} was ignored. Is it a misspelling of {near.replace('_', '-')}?")
        return None, True

    def label(self, name: str) -> str:
        if name in self:
            return self._given[name][0]
        return f"{self._section}.{name}" if self._section else f"--{self._prefix}{name.replace('_', '-')}"

    def shown(self, *names: str) -> str:
        """Sizes for an error message, such as "--pp-size (2) * --dp-size (3)"."""
        return " * ".join(f"{self.label(name)} ({self.size(name)})" for name in names)

    def size(self, name: str, default: int = 1, least: int = 1) -> int:
        return whole_number(*self._given[name], least) if name in self else default

    def product(self, *names: str) -> int:
        return math.prod(map(self.size, names))

    def divide(self, whole: str, *parts: str) -> int:
        return divide(self.size(whole), self.shown(whole), self.product(*parts), self.shown(*parts))

    def switch(self, name: str, default: bool = False) -> bool:
        if name not in self:
            return default
        label, value = self._given[name]
        if (truth := _TRUTH.get(str(value).strip().lower())) is None:
            raise SettingsError(f"{label} must be true or false, not {value!r}")
        return truth

    def text(self, name: str, default: str = "") -> str:
        value = self._given[name][1] if name in self else default
        return json.dumps(value, default=str, skipkeys=True) if isinstance(value, dict) else str(value).strip()

    def mapping(self, name: str) -> dict[str, Any]:
        """A JSON object, with any members given as `--name.member value`."""
        try:
            members = json.loads(self.text(name, "{}"))
        except (ValueError, RecursionError):
            members = None
        if not isinstance(members, dict):
            raise SettingsError(f"{self.label(name)} must be a JSON object, not {self.text(name)!r}")
        return members | {key.partition(".")[2]: self.text(key) for key in self._given if key.startswith(f"{name}.")}

    def as_flags(self, *, omit: Sequence[str], negatives: bool) -> tuple[str, ...]:
        """In the vocabulary's order and the engine's own spelling. Also checks each size and switch."""
        order, sizes = list(self._names), {entry.split()[0] for entry in self._vocabulary.sizes}
        flags = []
        for name in sorted(self._given.keys() - {*omit}, key=lambda name: (order.index(name.split(".")[0]), name)):
            option, dot, member = name.partition(".")
            flag = option.replace("_", "-") + dot + member
            if name not in self._switches:
                flags += [f"--{flag}", str(self.size(name)) if name in sizes else self.text(name)]
            elif self.switch(name) or negatives:
                flags.append(f"--{flag}" if self.switch(name) else f"--no-{flag}")
        return tuple(flags)


def divide(whole: int, whole_text: str, part: int, part_text: str) -> int:
    if whole % part:
        raise SettingsError(f"{whole_text} must be a multiple of {part_text}")
    return whole // part


def _is_flag(word: str) -> bool:
    return re.match(r"-+[A-Za-z]", word) is not None
