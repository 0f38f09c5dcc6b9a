"""The bearer token."""

import hmac
import re
from collections.abc import Iterable, Sequence

from modelexpress.access.rotation import Rotating
from modelexpress.errors import SettingsError
from modelexpress.settings import TOKEN_PATTERN, Settings

REFUSAL = "the token is missing or wrong; set MX_AUTH_TOKEN or MX_AUTH_TOKEN_PATH as on the server"
_LONGEST_FILE = 16 << 10


@Rotating
def _from_file(path: str, before: list[str] | None) -> list[str]:
    """No message shows the path, which may be a token in the wrong variable."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_LONGEST_FILE + 1)
    except OSError as error:
        raise SettingsError(f"cannot read the file that MX_AUTH_TOKEN_PATH names: {error.strerror}") from None
    found = [line.strip() for line in text.splitlines() if line.strip()]
    if not found or len(text) > _LONGEST_FILE or not all(re.fullmatch(TOKEN_PATTERN, token) for token in found):
        raise SettingsError(
            "the file that MX_AUTH_TOKEN_PATH names must hold one token on each line, "
            "in printable ASCII without spaces, and at most 16 KiB. Save it as UTF-8, not UTF-16."
        )
    return found


def tokens(settings: Settings) -> list[str]:
    """The first is sent and all are accepted, so that a fleet can change its token one pod at a time."""
    if settings.auth_token_path:
        return _from_file(settings.auth_token_path)
    return [settings.auth_token.get_secret_value()] if settings.auth_token else []


def credentials(settings: Settings) -> tuple[tuple[str, str], ...]:
    return tuple(("authorization", f"Bearer {token}") for token in tokens(settings)[:1])


def is_allowed(settings: Settings, metadata: Iterable[Sequence[str | bytes]] | None) -> bool:
    if not (accepted := tokens(settings)):
        return True
    given = next((str(value) for key, value in metadata or () if key == "authorization"), "").encode(errors="replace")
    return any(hmac.compare_digest(given, f"Bearer {token}".encode()) for token in accepted)
