"""The bearer token."""

import hmac
import re
from collections.abc import Iterable, Sequence

from modelexpress.access.accounts import claims
from modelexpress.access.rotation import Rotating
from modelexpress.errors import SettingsError
from modelexpress.settings import Settings
from modelexpress.settings.environment import clean, require_expanded
from modelexpress.settings.values import TOKEN_PATTERN

REFUSAL = "the token is missing or wrong; set MX_AUTH_TOKEN or MX_AUTH_TOKEN_PATH as on the server"
_LONGEST_FILE = 16 << 10

Metadata = tuple[tuple[str, str], ...]
_Received = Iterable[Sequence[str | bytes]] | None


@Rotating
def _from_file(path: str, before: list[str] | None) -> list[str]:
    """No message shows the path, which may be a token in the wrong variable."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_LONGEST_FILE + 1)
    except OSError as error:
        raise SettingsError(f"cannot read the file that MX_AUTH_TOKEN_PATH names: {error.strerror}") from None
    found = list(filter(None, map(clean, text.splitlines())))
    if not found or len(text) > _LONGEST_FILE or not all(re.fullmatch(TOKEN_PATTERN, token) for token in found):
        raise SettingsError(
            "the file that MX_AUTH_TOKEN_PATH names must hold one token on each line, "
            "in printable ASCII without spaces, and at most 16 KiB. Save it as UTF-8, not UTF-16."
        )
    try:
        for token in found:
            require_expanded(token, is_random=True)
    except SettingsError as error:
        raise SettingsError(f"the token in the file that MX_AUTH_TOKEN_PATH names is invalid: {error}") from None
    return found


def tokens(settings: Settings) -> list[str]:
    """The first is sent and all are accepted, so that a fleet can change its token one pod at a time."""
    if settings.auth_token_path:
        return _from_file(settings.auth_token_path)
    return [settings.auth_token.get_secret_value()] if settings.auth_token else []


def is_service_account(settings: Settings) -> bool:
    """Such a token is its pod's own, so no other worker could check it, and none may see it."""
    return any(map(claims, tokens(settings)[:1]))


def bearer(token: str) -> Metadata:
    return (("authorization", f"Bearer {token}"),)


def credentials(settings: Settings) -> Metadata:
    return bearer(found[0]) if (found := tokens(settings)) else ()


def shown(metadata: _Received) -> str:
    """The caller's token, or nothing."""
    header = next((str(value) for key, value in metadata or () if key == "authorization"), "")
    scheme, _, token = header.partition(" ")
    return token if scheme.lower() == "bearer" else ""


def is_ours(token: str, settings: Settings) -> bool:
    return any(hmac.compare_digest(token.encode(errors="replace"), ours.encode()) for ours in tokens(settings))
