"""The names of runs and versions."""

import re
from dataclasses import dataclass

from modelexpress.errors import SettingsError
from modelexpress.identity.source import SourceIdentity, short_digest

TRAINER_PREFIX = "trainer of "
_NAME = r"[A-Za-z0-9_.:/+-]{1,100}"


def checked(what: str, name: object) -> str:
    if type(name) not in (str, int) or not re.fullmatch(_NAME, str(name)):
        raise SettingsError(f"{what} must be a number, or up to 100 letters, digits and _.:/+-, not {name!r}")
    return str(name)


def run_of_model(model_name: str) -> str:
    """NVIDIA's clients name a model where we name a run."""
    return model_name if re.fullmatch(_NAME, model_name) else f"model-{short_digest(model_name)}"


def trainer_identity(run: str, world_size: int = 1) -> SourceIdentity:
    return SourceIdentity(model_name=TRAINER_PREFIX + run, tensor_parallel_size=world_size)


@dataclass(frozen=True)
class Publication:
    """One publication. A trainer that restarts may give an old name to other weights, so a name is not enough."""

    run: str
    version: str
    published_ms: int
    token: str

    @property
    def revision(self) -> str:
        """What stands for a checkpoint's revision in the identity of a replica at this version."""
        return f"{self.run}@{self.version}#{self.published_ms}-{self.token}"

    @classmethod
    def of(cls, revision: str) -> "Publication | None":
        match = re.fullmatch(rf"({_NAME})@({_NAME})#([0-9]{{1,19}})-([0-9a-f]+)", revision)
        return cls(match[1], match[2], int(match[3]), match[4]) if match else None

    def __str__(self) -> str:
        return f"version {self.version} of {self.run}"
