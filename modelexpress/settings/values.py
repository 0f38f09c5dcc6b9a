"""Each kind of value, in the spellings that people use. A reader raises SettingsError, which says what it expected."""

import datetime
import json
import os
import re
from collections.abc import Mapping

from modelexpress import limits
from modelexpress.errors import SettingsError
from modelexpress.settings.environment import clean, require_expanded

ACCOUNT_PREFIX = "system:serviceaccount:"
TOKEN_PATTERN = r"[!-~]+"

_ON = ("true", "t", "yes", "y", "on", "1", "enable", "enabled")
_OFF = ("false", "f", "no", "n", "off", "0", "disable", "disabled")
_NO_LIMIT = ("none", "off", "false", "disabled", "never", "unlimited", "inf", "infinite", "infinity")
_NUMBER = r"(?:[0-9][0-9_]*(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_LONGEST_SECONDS = 1e6
_SECONDS_IN = {
    name: seconds
    for names, seconds in [
        ("ms msec millisecond milliseconds", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
    ]
    for name in names.split()
}
_LEVELS = {
    name: level
    for level, names in [
        ("DEBUG", "debug trace verbose all notset 10"),
        ("INFO", "info information notice 20"),
        ("WARNING", "warning warn 30"),
        ("ERROR", "error err 40"),
        ("CRITICAL", "critical crit fatal off none 50"),
    ]
    for name in names.split()
}


def word(value: object) -> str:
    return str(value).strip().lower()


def items(text: str) -> list[str]:
    """With commas or spaces between them, and maybe in the brackets of a JSON, YAML or Helm list."""
    return [clean(item) for item in text.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()]


def switch(value: object) -> bool:
    if word(value) not in _ON + _OFF:
        raise SettingsError("expected true or false")
    return word(value) in _ON


def log_level(value: object) -> str:
    if word(value) not in _LEVELS:
        raise SettingsError("expected debug, info, warning, error or critical")
    return _LEVELS[word(value)]


def port(value: object) -> int:
    match = re.fullmatch(r":?([0-9]{1,5})(\.0|/tcp)?", word(value))
    if not match or int(match[1]) > 65535:
        raise SettingsError("expected a port from 0 to 65535, without a host")
    return int(match[1])


def seconds_or_zero(value: object) -> float:
    text = word(value.total_seconds() if isinstance(value, datetime.timedelta) else value).removeprefix("+")
    rest, total = f"{text}s" if re.fullmatch(_NUMBER, text) else text, 0.0
    while (part := re.match(rf"({_NUMBER})\s*([a-z]+)\s*", rest)) and part[2] in _SECONDS_IN:
        rest, total = rest[part.end() :], total + float(part[1]) * _SECONDS_IN[part[2]]
    if rest or not text:
        comma = "a comma may mean a fraction or thousands; " if "," in text else ""
        raise SettingsError(f"{comma}expected seconds, or a duration such as 1.5s, 5m or 1h30m")
    if total > _LONGEST_SECONDS:
        raise SettingsError(f"expected at most {_LONGEST_SECONDS:,.0f} seconds")
    return total


def seconds(value: object) -> float:
    if not (total := seconds_or_zero(value)):
        raise SettingsError("0 may mean at once or never; expected more than 0, or unset it for the default")
    return total


def is_no_limit(value: object) -> bool:
    return word(value) in _NO_LIMIT


def rate(value: object) -> int:
    """Bytes a second, or 0 for no cap."""
    if is_no_limit(value):
        return 0
    text = re.sub(r" ?/ ?", "/", str(value).strip())
    match = re.fullmatch(rf"({_NUMBER})\s*(?:([kmgt])(i?))?(b|bits?|bytes?)?(/s|/sec|ps)?", text, re.IGNORECASE)
    if not match:
        raise SettingsError("expected a rate such as 500MB/s, 2GiB/s, 500Mi or 10Gbit/s")
    number, prefix, binary, unit, per_second = (part or "" for part in match.groups())
    is_bits = unit.lower().startswith("bit") or unit + per_second == "bps"
    # Kubernetes counts 10G in bytes for memory, and in bits for bandwidth. Lower-case b is written for both.
    if not is_bits and (unit == "b" or (prefix and not unit)) and not (binary and not unit):
        size = f"{number}{prefix.upper()}{binary.lower()}"
        raise SettingsError(f"it may mean bytes or bits; write {size}B/s or {size}bit/s")
    scale: int = (1024 if binary else 1000) ** " kmgt".index(prefix.lower() or " ")
    if not (total := float(number) * scale / (8 if is_bits else 1)) < 2**63 or 0 < total < 1:
        raise SettingsError("expected at least one byte a second and less than 8 EiB, or 0 for no cap")
    return round(total)


def size(value: object) -> int:
    """As Kubernetes reads a quantity: 1G is a billion bytes, and 1Gi is 1024 to the third."""
    match = re.fullmatch(rf"({_NUMBER})\s*(?:([kmgtp])(i?))?(b|bytes?)?", word(value))
    if not match:
        raise SettingsError("expected a size such as 800GB, 1.5TB or 750Gi")
    scale: int = (1024 if match[3] else 1000) ** " kmgtp".index(match[2] or " ")
    if not 10**6 <= (total := float(match[1]) * scale) < 2**63:
        raise SettingsError("expected at least 1MB and less than 8 EiB. A plain number counts bytes")
    return round(total)


def size_or_zero(value: object) -> int:
    return 0 if word(value) in ("none", "0", *_OFF) else size(value)


def store_url(value: object) -> str:
    text = uri(value)
    if text and not re.match(r"(s3|gs|az)://[^/?]|(file://)?/[^/]", text):
        raise SettingsError("expected s3://bucket/prefix, gs://…, az://… or an absolute path")
    place, _, query = text.partition("?")
    if ("://" in place and "@" in text) or not re.fullmatch(r"((endpoint|region)=[^&]*&?)*", query):
        raise SettingsError("expected no options but ?endpoint=…&region=…. Put credentials in the environment")
    return text


def path(value: object) -> str:
    return os.path.expanduser(str(value).strip()) if value is not None else ""


def uri(value: object) -> str:
    return re.sub(r"^\w+://", lambda scheme: scheme[0].lower(), path(value))


def nics(text: str) -> str:
    if word(text) in ("auto", *_ON):
        return "auto"
    # NCCL_IB_HCA starts with = to match names exactly, as we always do.
    names = [] if word(text) in ("none", *_OFF) else items(text.removeprefix("="))
    if not all(re.fullmatch(r"[\w.-]+(:[0-9]+)?", name) for name in names):
        raise SettingsError("expected auto, or NICs such as mlx5_0,mlx5_1")
    return ",".join(names)


def accounts(text: str) -> str:
    names = [name.removeprefix(ACCOUNT_PREFIX).replace("/", ":") for name in items(text)]
    if (text and not names) or not all(re.fullmatch(r"[a-z0-9-]+:[a-z0-9.-]+", name) for name in names):
        raise SettingsError("expected namespace:name for each ServiceAccount, such as inference:vllm,rl:trainer")
    return ",".join(names)


def audiences(text: str) -> str:
    if not items(text):
        raise SettingsError("expected the audience of the workers' projected tokens, such as modelexpress")
    return ",".join(items(text))


def topology(value: object) -> str:
    """A label with no value is left out, as when a node lacks it. Two such nodes have nothing in common."""
    text = json.dumps(dict(value)) if isinstance(value, Mapping) else str(value).strip()
    expected = SettingsError("expected labels such as zone=a,rack=12")
    if len(text) > limits.STRING_LENGTH:
        raise SettingsError(f"expected at most {limits.STRING_LENGTH} characters")
    # As JSON or YAML writes a mapping.
    text, equals = (text[1:-1], ":") if text[:1] + text[-1:] == "{}" else (text, "=")
    pairs = re.split(r"[,;\n]", text)
    pairs = [part for pair in pairs for part in (pair.split() if pair.count(equals) > 1 else [pair]) if part.strip()]
    labels: dict[str, str] = {}
    for pair in pairs:
        key, _, label = map(clean, pair.partition(equals))
        if not key or equals not in pair or "=" in key + label:
            raise expected
        require_expanded(label)
        if label and labels.setdefault(key, label) != label:
            raise SettingsError(f"{key} has two values")
    if len(labels) > 32:
        raise SettingsError("expected at most 32 labels")
    return ",".join(f"{key}={label}" for key, label in labels.items())
