"""A short list of an archive's entries. A source gives it out, so that a host that has them all pulls nothing."""

import base64
import json
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from modelexpress import limits
from modelexpress.caches.kinds import Kind
from modelexpress.caches.scan import Entry

_HINT = "entries"


def as_hints(entries: Iterable[Entry]) -> dict[str, str]:
    """An entry is installed whole or not at all, so the folder that its files have in common stands for it."""
    listed: dict[str, tuple[str, list[str]]] = {}
    for kind, root, files in entries:
        listed.setdefault(kind.name, (str(root), []))[1].append(os.path.commonpath([file.path for file in files]))
    return {_HINT: base64.b64encode(zlib.compress(json.dumps(listed).encode())).decode()}


def lacks_any(roots: Mapping[Kind, Path], hints: Mapping[str, str]) -> bool:
    try:
        listed = json.loads(zlib.decompressobj().decompress(base64.b64decode(hints[_HINT]), limits.MESSAGE_BYTES))
        for kind, root in roots.items():
            their_root, paths = listed.get(kind.name, ("", ()))
            if (kind.is_movable or their_root == str(root)) and not all(os.path.lexists(root / p) for p in paths):
                return True
    except (KeyError, ValueError, TypeError, AttributeError, RecursionError, zlib.error):
        return True  # The archive itself is checked when it has arrived.
    return False
