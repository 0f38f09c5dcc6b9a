"""Why two identities have different ids."""

from typing import NamedTuple

from modelexpress.identity.source import SourceIdentity

_EXTRA = "extra_parameters."


class Difference(NamedTuple):
    field: str
    left: str | int | None  # None if it is not set.
    right: str | int | None


def differences(left: SourceIdentity, right: SourceIdentity) -> list[Difference]:
    """Empty exactly when the ids are equal, so case does not count."""
    ours, theirs = _flat(left), _flat(right)
    both = (Difference(name, ours.get(name), theirs.get(name)) for name in {**ours, **theirs})
    return [found for found in both if _hashed(found.left) != _hashed(found.right)]


def shown(value: str | int | None) -> str:
    return "unset" if value is None else '""' if value == "" else str(value)


def _flat(identity: SourceIdentity) -> dict[str, str | int]:
    fields = identity.to_dict()
    for name, value in fields.pop("extra_parameters").items():
        fields.setdefault(_EXTRA + name.lower(), value)
    return fields


def _hashed(value: str | int | None) -> object:
    return value.lower() if isinstance(value, str) else value
