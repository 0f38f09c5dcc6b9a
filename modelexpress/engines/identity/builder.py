"""Builds the source identity of any engine, from that engine's table of settings.

Fields are read directly. In a release that we know, one that is missing turns peers off, since a default could match
other weights.
"""

import contextlib
import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import NamedTuple

from modelexpress.engines.identity.checkpoint import Checkpoint
from modelexpress.engines.identity.unknown import for_identity
from modelexpress.errors import IdentityError
from modelexpress.identity.source import Framework, SourceIdentity
from modelexpress.identity.values import setting_text

log = logging.getLogger(__name__)

Release = tuple[int, ...]


@dataclass(frozen=True)
class Section:
    """Fields of one of an engine's config objects, by their effect. `name@0.34` exists only from that release."""

    path: str
    changes_bytes: str = ""
    forbids_sharing: str = ""
    cause: str = ""  # Why they forbid it, with {} for the field's name.
    harmless: Collection[object] = ()  # The values at which they do not. By default, the one that the engine declares.
    # If this is given, the sections of this path list every field, and any other field goes into the id.
    others: str = ""
    only_for: str = ""  # A kind of model: "moe" or "draft".
    prefix: str = ""  # For the fields' names in the identity.


class Config(NamedTuple):
    """One of an engine's config objects."""

    values: object
    declared: Collection[str] = ()
    default: Callable[[str], object] = lambda name: ...  # An engine that declares none has all its fields in the id.


@dataclass(frozen=True, kw_only=True)
class Engine:
    name: str
    package: str
    framework: Framework
    sections: Sequence[Section]
    releases: Sequence[tuple[Release, Release]] = ()  # Each range leaves out its end. With none, any release will do.
    releases_text: str = ""
    resolves_none_to_false: bool = False
    # By path, every field that a config has in any of those releases.
    known: Mapping[str, Collection[str]] = field(default_factory=dict)
    _warnings: set[str] = field(default_factory=set)

    @property
    def version(self) -> str:
        return str(import_module(self.package).__version__)

    def require_known_release(self) -> None:
        if not self.is_known_release:
            raise IdentityError(
                f"{self.name} {self.version} may have settings that change weights and that we do not know. "
                f"Use {self.name} {self.releases_text}, or a newer modelexpress."
            )

    @property
    def is_known_release(self) -> bool:
        return not self.releases or any(first <= _release(self.version) < end for first, end in self.releases)

    @contextlib.contextmanager
    def requiring_fields(self) -> Iterator[None]:
        try:
            yield
        except (AttributeError, ImportError) as error:
            raise self.lacking(error) from None

    def lacking(self, what: object) -> IdentityError:
        return IdentityError(f"{self.name} {self.version} lacks a field that the identity needs: {what}")

    def classify(self, read: Callable[[str], Config], **kinds: bool) -> dict[str, object]:
        """The settings that change this kind of model's bytes. Raises if the weights must not be shared."""
        # A release after those that we know will do, if we can tell which of its settings are new.
        if not (self.known and _release(self.version) >= self.releases[-1][1]):
            self.require_known_release()
        settings: dict[str, object] = {}
        for section in self.sections:
            if (section.only_for and not kinds[section.only_for]) or (config := read(section.path)).values is None:
                continue
            for name in self._existing(section.forbids_sharing, config):
                value = getattr(config.values, name)
                if value not in section.harmless if section.harmless else self.changed(config, [name]):
                    raise IdentityError(f"{section.cause.format(name)}, so these weights are not shared")
            changed = self.changed(config, self._existing(section.changes_bytes, config))
            settings |= {section.prefix + name: value for name, value in changed.items()}
        return settings | self._unknown_settings(read)

    def _unknown_settings(self, read: Callable[[str], Config]) -> dict[str, object]:
        known = {**self.known, **{s.path: self.classified(s.path) for s in self.sections if s.others}}
        settings, names = dict[str, object](), []
        for path, fields in known.items():
            unknown = sorted(set((config := read(path)).declared) - set(fields))
            names += [f"{path}.{name}" for name in unknown]
            settings |= {f"{path}.{name}": value for name, value in for_identity(self.changed(config, unknown)).items()}
        if names or not self.is_known_release:
            listed = f" Settings that we do not know count in the id where they are set: {', '.join(names)}."
            self._warn_once(f"{self.name} {self.version} is newer than we have tested.{listed if names else ''}")
        return settings

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            log.warning("%s Run `modelexpress verify` before you rely on peers.", text)

    def classified(self, path: str) -> list[str]:
        lists = [f"{s.changes_bytes} {s.forbids_sharing} {s.others}" for s in self.sections if s.path == path]
        return [entry.partition("@")[0] for entry in " ".join(lists).split()]

    def changed(self, config: Config, names: Iterable[str]) -> dict[str, object]:
        """Leaves out values that equal the engine's default. Its version is in the id, so no meaning is lost."""
        changed = {}
        for name in names:
            value, default = getattr(config.values, name), config.default(name)
            if value != default and not (self.resolves_none_to_false and default is None and value is False):
                changed[name] = value
        return changed

    def _existing(self, names: str, config: Config) -> list[str]:
        """A later release may have dropped a field. If it has renamed or moved it, that is one we do not know."""
        entries = [entry.partition("@") for entry in names.split()]
        if not self.is_known_release:
            return [name for name, _, _ in entries if name in config.declared]
        return [name for name, _, since in entries if _release(since) <= _release(self.version)]

    def identity(
        self,
        checkpoint: Checkpoint | str,
        *,
        sizes: tuple[int, int, int],
        dtype: object,
        quantization: str | None,
        settings: Mapping[str, object],
        gpu_arch: str = "",
    ) -> SourceIdentity:
        """`sizes` are tp, pp and ep. Compile caches do not depend on the weights, and give only the model's name."""
        if isinstance(checkpoint, Checkpoint):
            name, revision, settings = checkpoint.model_name, checkpoint.revision(), {**settings, **checkpoint.choices}
        else:
            name, revision = checkpoint, ""
        return SourceIdentity(
            model_name=name,
            revision=revision,
            backend_framework=self.framework.value,
            backend_framework_version=self.version,
            tensor_parallel_size=sizes[0],
            pipeline_parallel_size=sizes[1],
            expert_parallel_size=sizes[2],
            dtype=str(dtype or "").removeprefix("torch."),
            quantization=quantization or "",
            gpu_arch=gpu_arch,
            extra_parameters={name: setting_text(name, value) for name, value in settings.items()},
        )


def _release(version: str) -> Release:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))
