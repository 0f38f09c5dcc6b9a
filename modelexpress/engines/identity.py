"""Builds the source identity of any engine, from that engine's table of settings.

Fields are read directly. One that is missing turns peers off, since a default could match other weights.
"""

import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import NamedTuple

from modelexpress.engines.checkpoint import Checkpoint
from modelexpress.errors import IdentityError
from modelexpress.identity.source import Framework, SourceIdentity
from modelexpress.identity.values import setting_text

Release = tuple[int, ...]


@dataclass(frozen=True)
class Section:
    """Fields of one of an engine's config objects, by their effect. `name@0.34` exists only from that release."""

    path: str
    changes_bytes: str = ""
    forbids_sharing: str = ""
    cause: str = ""  # Why they forbid it, with {} for the field's name.
    harmless: Collection[object] = ()  # The values at which they do not. By default, the one that the engine declares.
    # If this is given, the sections of this path list every field, and any other field turns peers off.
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

    @property
    def version(self) -> str:
        return str(import_module(self.package).__version__)

    def supported_release(self) -> Release:
        release = _release(self.version)
        if self.releases and not any(first <= release < end for first, end in self.releases):
            raise IdentityError(
                f"{self.name} {self.version} may have settings that change weights and that we do not know. "
                f"Use {self.name} {self.releases_text}, or a newer modelexpress."
            )
        return release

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
        self.supported_release()
        settings: dict[str, object] = {}
        for section in self.sections:
            if (section.only_for and not kinds[section.only_for]) or (config := read(section.path)).values is None:
                continue
            if section.others and (unknown := set(config.declared) - set(self.classified(section.path))):
                raise IdentityError(
                    f"{self.name} has {section.path} settings whose effect we do not know: {sorted(unknown)}"
                )
            for name in self._existing(section.forbids_sharing):
                value = getattr(config.values, name)
                if value not in section.harmless if section.harmless else self.changed(config, [name]):
                    raise IdentityError(f"{section.cause.format(name)}, so these weights are not shared")
            changed = self.changed(config, self._existing(section.changes_bytes))
            settings |= {section.prefix + name: value for name, value in changed.items()}
        return settings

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

    def _existing(self, names: str) -> list[str]:
        entries = [entry.partition("@") for entry in names.split()]
        return [name for name, _, since in entries if _release(since) <= self.supported_release()]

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
