"""modelexpress diff"""

import json
import re
from dataclasses import fields
from pathlib import Path

from modelexpress.cli.fleet.families import sharing
from modelexpress.errors import IdentityError, SettingsError
from modelexpress.identity.difference import differences, shown
from modelexpress.identity.source import SourceIdentity
from modelexpress.registry.client import catalog
from modelexpress.registry.client.connection import for_commands
from modelexpress.registry.convert import to_wire
from modelexpress.settings import Settings
from modelexpress.text import table

_REMEDY = "Make one with `modelexpress identity --json MODEL > FILE`."


def run(left_name: str, right_name: str, as_json: bool) -> None:
    left, right = _identity(left_name), _identity(right_name)
    found, (how_much, how) = differences(left, right), sharing(left, right)
    if as_json:
        ids = {"left": left.mx_source_id, "right": right.mx_source_id}
        verdict = {"same": not found, "sharing": how_much, "differences": [item._asdict() for item in found]}
        print(json.dumps(ids | verdict, indent=2))
    elif found:
        rows = [(name, shown(ours), shown(theirs)) for name, ours, theirs in found]
        print("\n".join(table([("field", left.mx_source_id, right.mx_source_id), *rows])))
        print(f"\n{how}")
    else:
        print(f"no difference: both are {left.mx_source_id}")


def _identity(name: str) -> SourceIdentity:
    if re.fullmatch("[0-9a-fA-F]{16}", name) and not Path(name).exists():
        return _from_registry(name.lower())
    try:
        identity = _from_file(json.loads(Path(name).read_bytes()))
        to_wire(identity)  # Refuses text that is not Unicode.
        return identity
    except OSError as error:
        raise SettingsError(f"{name} is neither an id of 16 hex digits nor a readable file: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise IdentityError(f"{name} is not an identity file: {error}. {_REMEDY}") from None


def _from_registry(source_id: str) -> SourceIdentity:
    registry = for_commands(Settings())
    refs = catalog.listed(registry).get(source_id)
    if identity := catalog.identity_of(registry, refs[0]) if refs else None:
        return identity
    raise IdentityError(f"the registry at {registry.address} does not know {source_id}. Give a file instead. {_REMEDY}")


def _from_file(document: object) -> SourceIdentity:
    """The output of `identity --json`, one source of `sources --json`, or only the fields."""
    values = document.get("identity", document) if isinstance(document, dict) else None
    if not isinstance(values, dict) or "model_name" not in values:
        raise IdentityError("it has no model_name")
    if unknown := values.keys() - {"mx_source_id", *(spec.name for spec in fields(SourceIdentity))}:
        raise IdentityError(f"{min(unknown)!r} is not a field of an identity")
    return SourceIdentity(**{name: value for name, value in values.items() if name != "mx_source_id"})
