"""The checkpoint that a storage load would read. Each engine extends this with its own loaders."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from modelexpress.errors import LoadError
from modelexpress.identity.checkpoint.revision import names_absent_weights, revision_of
from modelexpress.load.family.files import Files
from modelexpress.parts.slices import Form


@dataclass
class Checkpoint:
    model_name: str
    location: str
    override: str  # MX_MODEL_REVISION, if that describes this checkpoint.
    format: str = "auto"
    hub_cache: str | None = None
    commit: str = ""  # The one that the engine has chosen, if `location` is a Hub id.

    @property
    def choices(self) -> dict[str, object]:
        """A checkpoint may hold several sets of weights. These settings pick one."""
        return {} if self.format == "auto" else {"storage_format": self.format}

    def revision(self) -> str:
        return revision_of(self.location, override=self.override, commit=self.commit, hub_cache=self.hub_cache)

    def require_revision(self, before: str) -> None:
        """Runs after a storage load, since the id must name the bytes that were read."""
        if self.revision() != before:
            raise LoadError("the checkpoint changed while it was being read")

    def other_revisions(self, model: Any, own_path: str, commit_of: Callable[[str, Any], str]) -> dict[str, str]:
        """Some models, such as Ultravox, also read checkpoints that only the built model names."""
        facts = {}
        for source in model.secondary_weights if hasattr(model, "secondary_weights") and not self.override else ():
            if (location := source.model_or_path) != own_path:
                revision = revision_of(location, commit=commit_of(location, source.revision), hub_cache=self.hub_cache)
                facts[f"the checkpoint for {source.prefix or location}"] = revision
        return facts

    def open_files(self, forms: Mapping[str, Form]) -> Files:
        """For reading only these tensors. Other formats may choose other files, or convert what they read."""
        if self.format not in ("auto", "safetensors", "fastsafetensors", "instanttensor"):
            raise LoadError(f"the {self.format} loader cannot read only what other layouts lack", kind="layout")
        return Files(self.location, self.commit, self.hub_cache, forms)

    def has_weight_files(self) -> bool:
        return not names_absent_weights(self.location)

    def no_weight_files(self, reason: str, detail: str = "") -> LoadError:
        return LoadError(
            f"{self.location} has no weight files, and peers could not supply them: {reason}.{detail} "
            "Start a source from the full checkpoint first, or put the weight files here."
        )
