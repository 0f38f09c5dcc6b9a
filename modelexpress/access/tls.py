"""The certificates in MX_TLS_DIR, which has the file names of a Kubernetes TLS secret."""

import contextlib
import ssl
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from modelexpress.access.rotation import Rotating
from modelexpress.errors import SettingsError
from modelexpress.settings import Settings

# Workers' addresses come and go, so their certificates carry this name instead.
PEER_NAME = "modelexpress-peer"
_FILES = ("ca.crt", "tls.crt", "tls.key")


class Certificates(NamedTuple):
    authority: bytes | None  # None means the system's roots.
    chain: bytes | None
    key: bytes | None
    as_client: ssl.SSLContext
    as_server: dict[bool, ssl.SSLContext]  # By whether clients must show a certificate.

    def __repr__(self) -> str:
        return "Certificates(...)"


def for_client(settings: Settings) -> Certificates | None:
    return _from_folder(settings.tls_dir) if settings.tls_dir else None


def for_server(settings: Settings) -> Certificates | None:
    found = for_client(settings)
    if found and not found.chain:
        raise SettingsError(f"serving over TLS needs tls.crt and tls.key in MX_TLS_DIR={settings.tls_dir}")
    if found and settings.tls_mutual and not found.authority:
        raise SettingsError(f"MX_TLS_MUTUAL needs ca.crt in MX_TLS_DIR={settings.tls_dir}")
    return found


def check_as_peer(settings: Settings) -> None:
    """Shakes hands with itself, as two workers with these certificates would."""
    if not (found := for_server(settings)):
        return
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = found.as_client.wrap_bio(down, up, server_hostname=PEER_NAME)
    server = found.as_server[settings.tls_mutual].wrap_bio(up, down, server_side=True)
    try:
        for side in (client, server) * 3:
            with contextlib.suppress(ssl.SSLWantReadError):
                side.do_handshake()
    except ssl.SSLError as error:
        raise SettingsError(
            f"other workers would refuse tls.crt ({error}). It must be current, be signed by ca.crt, "
            f"name {PEER_NAME}, and allow client use if TLS is mutual."
        ) from None


@Rotating
def _from_folder(folder: str, before: Certificates | None) -> Certificates:
    try:
        paths = [Path(folder, name) for name in _FILES]
        # A file that was there must still be.
        needed = [path.exists() or bool(before and before[number]) for number, path in enumerate(paths)]
        return _parse(
            folder, *(path.read_bytes() if wanted else None for path, wanted in zip(paths, needed, strict=True))
        )
    except OSError as error:  # Includes ssl.SSLError.
        raise SettingsError(
            f"cannot use MX_TLS_DIR={folder}: {error}. Its files must be PEM, and tls.key the key of tls.crt."
        ) from None


@lru_cache(maxsize=4)
def _parse(folder: str, authority: bytes | None, chain: bytes | None, key: bytes | None) -> Certificates:
    if bool(chain) != bool(key) or not (authority or chain):
        raise SettingsError(f"MX_TLS_DIR={folder} must hold ca.crt, or tls.crt and tls.key, or all three")

    def refuse_password() -> str:
        raise SettingsError(f"{folder}/tls.key has a password. Store it without one.")

    def context(protocol: ssl._SSLMethod, checks_other_side: bool) -> ssl.SSLContext:
        made = ssl.SSLContext(protocol)
        made.minimum_version = ssl.TLSVersion.TLSv1_3
        made.verify_mode = ssl.CERT_REQUIRED if checks_other_side else ssl.CERT_NONE
        if authority is not None:
            made.load_verify_locations(Path(folder, "ca.crt"))
        if chain:
            made.load_cert_chain(Path(folder, "tls.crt"), Path(folder, "tls.key"), refuse_password)
        return made

    as_server = {mutual: context(ssl.PROTOCOL_TLS_SERVER, mutual) for mutual in (False, True)}
    return Certificates(authority, chain, key, context(ssl.PROTOCOL_TLS_CLIENT, True), as_server)
