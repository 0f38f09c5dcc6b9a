"""Variables as their author meant them, without what env files, Secrets and Kubernetes add."""

import os
import re

from modelexpress.errors import SettingsError

_QUOTES = ('""', "''", "\u201c\u201d", "\u2018\u2019")
# For each Service, Kubernetes gives every pod of its namespace variables that start with the Service's name.
_SERVICE_LINK = r".+_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?)"
_REFERENCE = r"\$\([A-Za-z_][\w.-]*\)|\$\{[A-Za-z_][^${}]*\}|\{\{[^{}]*\}\}|<no value>|<nil>"
_BARE_REFERENCE = r"\$[A-Z][A-Z0-9]*_[A-Z0-9_]+"


def clean(text: str) -> str:
    """`docker --env-file` and ConfigMaps keep the quotes that a shell would have removed."""
    text = _trim(text)
    return _trim(text[1:-1]) if len(text) > 1 and text[0] + text[-1] in _QUOTES else text


def _trim(text: str) -> str:
    return text.strip().strip("\ufeff\u200b").strip()


def variables() -> dict[str, str]:
    """Those that are not empty, under upper-case names. A name that is written exactly so wins."""
    found: dict[str, str] = {}
    for written, text in os.environ.items():
        name, value = _trim(written).upper(), clean(text)
        if value and not _is_service_link(name, value) and (written == name or name not in found):
            found[name] = value
    return found


def _is_service_link(name: str, value: str) -> bool:
    is_url = name.endswith("_PORT") and value.startswith(("tcp://", "udp://", "sctp://"))
    return is_url or bool(re.fullmatch(_SERVICE_LINK, name))


def require_expanded(text: str, is_random: bool = False) -> None:
    """A random secret may hold any characters, so only one that is nothing but a reference is refused."""
    whole = re.fullmatch(rf"{_REFERENCE}|{_BARE_REFERENCE}|\$[A-Z]+|null|undefined", text)
    if found := whole or (not is_random and re.search(_REFERENCE, text)):
        raise SettingsError(
            f"{'it' if is_random else found[0]} is a placeholder that nothing filled in. "
            "In Kubernetes, write $(NAME), and define NAME earlier in the container's env"
        )
