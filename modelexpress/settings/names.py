"""Variables that look like settings, but do nothing."""

import difflib
import logging
import re
from collections.abc import Collection
from typing import NamedTuple

from modelexpress.settings import environment
from modelexpress.text import plain

# Names from existing deployments. Each wins over the MX_* name of the same setting.
OLDER_NAMES = {
    "server_address": "MODEL_EXPRESS_URL",
    "cache_directory": "MODEL_EXPRESS_CACHE_DIRECTORY",
    "log_level": "MODEL_EXPRESS_LOG_LEVEL",
    "service_accounts": "MODEL_EXPRESS_SECURITY_ALLOWED_SERVICE_ACCOUNTS",
    "token_audience": "MODEL_EXPRESS_SECURITY_TOKEN_AUDIENCES",
}

_PREFIX = r"^(EXPORT\s+)?(MX|MODEL[_-]?EXPRESS)[_.-]+"
# Settings of NVIDIA's package whose job is done in another way here.
_REPLACED = {
    "MODEL_EXPRESS_(SERVER_)?ENDPOINT": "MX_SERVER_ADDRESS",
    "MODEL_EXPRESS_SERVER_HOST": "`modelexpress serve --host`",
    "MODEL_EXPRESS_SERVER_PORT": "`modelexpress serve --port`",
    "MODEL_EXPRESS_SERVER_METRICS_PORT|MX_METRICS_PUSHGATEWAY": "MX_METRICS_PORT",
    "MX_METADATA_PORT": "MX_WORKER_DATA_PORT",
    "MX_REDIS_(URL|HOST|PORT)": "REDIS_URL",
    "MX_SOURCE_QUERY_TIMEOUT": "MX_WAIT_TIMEOUT",
    "MX_INSTANT_TENSOR|MX_GDS_(MAX_CHUNK_KB|THREADS|TIMEOUT)": "MX_STORAGE_FORMAT",
    "MX_K8S_SERVICE_PATTERN": "a registry, in MX_SERVER_ADDRESS",
}
# Its other settings, which tune what we do not have or decide for ourselves.
_UNNEEDED = (
    "MODEL_EXPRESS_(CACHE_.+|LOG_FORMAT|NO_SHARED_STORAGE|SECURITY_(MODE|CACHE_TTL_SECS)|TIMEOUT|TRANSFER_CHUNK_SIZE)"
    "|MX_(K8S|P2P|REFIT|RESHARD|VMM)_.+|MX_ARTIFACT_(BUNDLE_ROOT|COMPILE_CONFIG_DIGEST|READY_.+|TRANSFER_CHUNK_SIZE)"
    "|MX_METRICS_(BIND_RETRY_SECS|SCHEME|SOURCE_ID_LABEL)|MX_(GC|PUBLISH)_TIMEOUT_SECS|MX_(CONTIGUOUS|POOL)_REG"
    "|MX_(ARENA_SINGLE_MR|AUTH_TOKEN_TTL_SECONDS|DISABLE_PATCHES|METADATA_NAMESPACE|MS_DISTRIBUTED)"
    "|MX_(RDMA_NIC_PIN_MIN_RATE_GBPS|REAPER_SCAN_INTERVAL_SECS|TRANSFER_LOG_DIR)"
)


class Note(NamedTuple):
    level: int
    text: str  # It never shows a value, since a misspelt name may hold a token.


def ignored(known: Collection[str]) -> list[Note]:
    notes, unneeded = [], []
    for name in sorted(environment.variables()):
        if name in known or not re.match(_PREFIX, name):
            continue
        if instead := next((ours for theirs, ours in _REPLACED.items() if re.fullmatch(theirs, name)), ""):
            notes.append(
                Note(logging.WARNING, f"{name} is a setting of NVIDIA's package, and is ignored. Use {instead}.")
            )
        elif re.fullmatch(_UNNEEDED, name):
            unneeded.append(plain(name))
        else:
            notes.append(Note(logging.WARNING, f"{plain(name)} is not a setting, and is ignored.{hint(name, known)}"))
    if unneeded:
        notes.append(Note(logging.INFO, f"These settings of NVIDIA's package are not needed: {', '.join(unneeded)}."))
    return notes


def hint(name: str, known: Collection[str]) -> str:
    """A sentence that names the nearest of `known`, if one is near. The prefix that all share does not count."""

    def likeness(other: str) -> float:
        ours, theirs = (re.sub(_PREFIX, "", text.upper()) for text in (name, other))
        has_all_words = set(ours.split("_")) <= set(theirs.split("_"))
        return difflib.SequenceMatcher(None, ours, theirs).ratio() + 0.3 * has_all_words

    nearest = max(sorted(known, reverse=True), key=likeness)
    return f" Did you mean {nearest}?" if likeness(nearest) >= 0.6 else ""
