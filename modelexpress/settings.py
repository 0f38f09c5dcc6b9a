"""Every setting, read once from the environment. docs/configuration.md describes them."""

import os
import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, ByteSize, Field, SecretStr, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from modelexpress import limits
from modelexpress.errors import SettingsError

DEFAULT_REGISTRY_PORT = 8001

# Names from existing deployments. Each wins over the MX_* name of the same setting.
OLDER_NAMES = {
    "server_address": "MODEL_EXPRESS_URL",
    "log_level": "MODEL_EXPRESS_LOG_LEVEL",
    "service_accounts": "MODEL_EXPRESS_SECURITY_ALLOWED_SERVICE_ACCOUNTS",
    "token_audience": "MODEL_EXPRESS_SECURITY_TOKEN_AUDIENCES",
}
ACCOUNT_PREFIX = "system:serviceaccount:"
TOKEN_PATTERN = r"[!-~]+"

_HOST = r"\[[0-9a-fA-F:.]+\]|[\w.-]+"
_Lower = BeforeValidator(lambda value: str(value).strip().lower())
_Upper = BeforeValidator(lambda value: str(value).strip().upper())
_Port = Annotated[int, Field(ge=0, le=65535)]
_Seconds = Annotated[float, Field(gt=0, le=1e6)]


class Address(NamedTuple):
    host: str
    port: int
    tls: bool = False

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = re.fullmatch(rf"(?:(https?)://)?({_HOST})(?::(\d+))?/?", text.strip())
        port = int(match[3] or DEFAULT_REGISTRY_PORT) if match else 0
        if not match or not 0 < port < 65536:
            raise SettingsError("expected host:port with a port from 1 to 65535, such as registry:8001")
        return cls(match[2].strip("[]"), port, match[1] == "https")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class StorageSettings(BaseSettings):
    """Which checkpoint to read. These hold even when an invalid peer setting turns peers off."""

    model_config = SettingsConfigDict(
        env_prefix="MX_", env_ignore_empty=True, frozen=True, str_strip_whitespace=True, protected_namespaces=()
    )

    model_revision: str = ""
    model_uri: str = ""
    storage_format: Annotated[str, _Lower] = ""
    run: str = ""
    require_peers: Annotated[bool, _Lower] = False

    def refuse_run(self, engine: str) -> None:
        if self.run:
            raise SettingsError(
                f"MX_RUN is set, but only vLLM can join a run. Unset it to serve the checkpoint in {engine}."
            )

    def __init__(self, **values: Any) -> None:
        names = {field: f"MX_{field.upper()}" for field in type(self).model_fields if field not in values}
        for field, name in OLDER_NAMES.items():
            if field in names and os.environ.get(name):
                values[field], names[field] = os.environ[name], name
        try:
            super().__init__(**values)
        except ValidationError as invalid:
            problems = []
            for error in invalid.errors():
                problem = error["msg"].removeprefix("Value error, ")
                for field in map(str, error["loc"][:1]):
                    may_be_secret = "token" in field or "@" in str(error["input"])
                    value = "" if may_be_secret else f"={error['input']!r}"
                    problem = f"{names.get(field, field)}{value} is invalid: {problem}"
                problems.append(problem)
            raise SettingsError("; ".join(problems)) from None


class Settings(StorageSettings):
    """Keyword arguments win over the environment: `Settings(transport="tcp")` over `MX_TRANSPORT`."""

    server_address: str = ""
    auth_token: SecretStr = SecretStr("")
    auth_token_path: str = ""
    service_accounts: str = ""
    token_audience: str = "modelexpress"
    kubernetes_dir: str = "/var/run/secrets/kubernetes.io/serviceaccount"
    tls_dir: str = ""
    tls_mutual: Annotated[bool, _Lower] = False
    trusted_network: Annotated[bool, _Lower] = False
    artifact_transfer: Annotated[bool, _Lower] = False
    transport: Annotated[Literal["auto", "nixl", "tcp"], _Lower] = "auto"
    nixl_backend: Annotated[Literal["AUTO", "UCX", "LIBFABRIC"], _Upper] = "AUTO"
    worker_host: str = ""
    worker_grpc_port: _Port = 0
    worker_data_port: _Port = 0
    # These two have no default, since a load that is advancing should go on however long it takes.
    transfer_timeout: _Seconds | None = None
    wait_timeout: Annotated[float, Field(ge=0, le=1e6)] | None = None
    stall_timeout: _Seconds = 4
    registry_timeout: _Seconds | None = None
    # Kubernetes kills a pod 30 s after SIGTERM unless told otherwise, and the engine needs some of that time too.
    drain_timeout: Annotated[float, Field(ge=0, le=1e6)] = 25
    storage_stall_timeout: _Seconds = 30
    max_upload_rate: ByteSize = ByteSize(0)
    topology: str = ""
    rdma_nic_pin: str = ""
    heartbeat_interval_secs: _Seconds = 5
    # Three of the 30-second beats of upstream's clients.
    heartbeat_timeout_secs: _Seconds = 90
    metrics_enabled: Annotated[bool | None, BeforeValidator(lambda value: str(value).strip() if value else value)] = (
        None
    )
    metrics_port: _Port = 0
    log_level: Annotated[Literal["DEBUG", "INFO", "WARNING", "ERROR"], _Upper] = "INFO"

    @model_validator(mode="after")
    def _check_access(self) -> "Settings":
        if self.auth_token and self.auth_token_path:
            raise SettingsError("MX_AUTH_TOKEN and MX_AUTH_TOKEN_PATH are both set. Keep one.")
        if self.tls_mutual and not self.tls_dir:
            raise SettingsError("MX_TLS_MUTUAL needs the certificates in MX_TLS_DIR")
        if self.tls_dir and self.server_address.startswith("http://"):
            raise SettingsError("MX_TLS_DIR is set, but the registry's address starts with http://. Use https://.")
        return self

    @property
    def is_closed(self) -> bool:
        """With no credential, a process keeps to its own host, unless the user has opened it to the network."""
        return not (self.auth_token or self.auth_token_path or self.tls_mutual or self.trusted_network)

    @property
    def refit_timeout(self) -> float:
        """Ranks that wait for each other in an update need a limit, since a server may be paused meanwhile."""
        return self.transfer_timeout or 300

    def port_for_metrics(self, default: int) -> int | None:
        """Naming a port turns metrics on, unless they are expressly off."""
        enabled = bool(self.metrics_port) if self.metrics_enabled is None else self.metrics_enabled
        return self.metrics_port or default if enabled else None

    @field_validator("service_accounts")
    @classmethod
    def _check_accounts(cls, text: str) -> str:
        names = [name.removeprefix(ACCOUNT_PREFIX).replace("/", ":") for name in _items(text)]
        if (text and not names) or not all(re.fullmatch(r"[a-z0-9-]+:[a-z0-9.-]+", name) for name in names):
            raise SettingsError("expected namespace:name for each ServiceAccount, such as inference:vllm,rl:trainer")
        return ",".join(names)

    @property
    def accounts(self) -> list[str]:
        return _items(self.service_accounts)

    @field_validator("token_audience")
    @classmethod
    def _check_audiences(cls, text: str) -> str:
        if not _items(text):
            raise SettingsError("expected the audience of the workers' projected tokens, such as modelexpress")
        return text

    @property
    def audiences(self) -> list[str]:
        return _items(self.token_audience)

    @field_validator("server_address")
    @classmethod
    def _check_address(cls, text: str) -> str:
        if text:
            Address.parse(text)
        return text

    @field_validator("worker_host")
    @classmethod
    def _check_host(cls, text: str) -> str:
        host = text.strip("[]")
        if host in ("0.0.0.0", "::") or not re.fullmatch(r"[\w.-]*|[0-9a-fA-F.]*(:[0-9a-fA-F.]*){2,}", host):
            raise SettingsError("expected a name or address at which other hosts reach this one, without a port")
        return host

    @field_validator("max_upload_rate", mode="before")
    @classmethod
    def _check_rate(cls, rate: object) -> object:
        text = str(rate).strip().removesuffix("/s")
        # Lower-case b usually means bits, and would be read as bytes.
        if not re.fullmatch(r"\d+(\.\d+)? ?([kKMGT]i?B|[KMGT]?bit)?", text):
            raise SettingsError("expected a rate such as 500MB/s, 2GiB/s or 10Gbit/s")
        return text

    @field_validator("topology")
    @classmethod
    def _check_topology(cls, text: str) -> str:
        _labels(text)
        return text

    @property
    def labels(self) -> dict[str, str]:
        return _labels(self.topology)

    @field_validator("rdma_nic_pin")
    @classmethod
    def _check_nics(cls, text: str) -> str:
        names = text.replace(" ", "")
        if not re.fullmatch(r"|[\w.-]+(:\d+)?(,[\w.-]+(:\d+)?)*", names):
            raise SettingsError("expected auto, or NICs such as mlx5_0,mlx5_1")
        return {"auto": "auto", "off": "", "0": "", "false": ""}.get(names.lower(), names)

    @field_validator("auth_token")
    @classmethod
    def _check_token(cls, token: SecretStr) -> SecretStr:
        text = token.get_secret_value().strip()
        if text and not re.fullmatch(TOKEN_PATTERN, text):
            raise SettingsError("expected printable ASCII without spaces")
        return SecretStr(text)


def _items(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _labels(text: str) -> dict[str, str]:
    pairs = [[part.strip() for part in pair.split("=")] for pair in text.split(",") if pair.strip()]
    if not all(len(pair) == 2 and all(pair) for pair in pairs):
        raise SettingsError("expected labels such as zone=a,rack=12")
    if len(pairs) > 32 or len(text) > limits.STRING_LENGTH:
        raise SettingsError(f"expected at most 32 labels and {limits.STRING_LENGTH} characters")
    return {pair[0]: pair[1] for pair in pairs}
