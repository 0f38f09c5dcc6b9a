"""Why two identities do not match."""

from typing import NamedTuple

from modelexpress.identity.source import SourceIdentity

_EXTRA = "extra_parameters."
_FIELDS_NAMED = 6


class Difference(NamedTuple):
    field: str
    left: str | int | None  # None if it is not set.
    right: str | int | None


def differences(left: SourceIdentity, right: SourceIdentity) -> list[Difference]:
    """Empty exactly when they match. Case counts, though two ids may be equal in spite of it."""
    ours, theirs = _flat(left), _flat(right)
    both = (Difference(name, ours.get(name), theirs.get(name)) for name in {**ours, **theirs})
    return [found for found in both if found.left != found.right]


def difference_text(ours: SourceIdentity, theirs: SourceIdentity) -> str:
    fields = [
        f"{name[:80]} ({shown(here)[:100]} here, {shown(there)[:100]} there)"
        for name, here, there in differences(ours, theirs)
    ]
    if len(fields) > _FIELDS_NAMED:
        fields[_FIELDS_NAMED:] = [f"and {len(fields) - _FIELDS_NAMED} more"]
    return ", ".join(fields)


def shown(value: str | int | None) -> str:
    return "unset" if value is None else '""' if value == "" else str(value)


def _flat(identity: SourceIdentity) -> dict[str, str | int]:
    fields = identity.to_dict()
    extras = fields.pop("extra_parameters")
    return fields | {_EXTRA + name: value for name, value in extras.items()}
