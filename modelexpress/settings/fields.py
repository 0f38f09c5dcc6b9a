"""Every setting, with its kind and its default."""

import logging
import re
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    model_validator,
)

from modelexpress.errors import SettingsError
from modelexpress.settings import environment, names, values
from modelexpress.settings.address import Address, advertised_host

log = logging.getLogger(__name__)

OUR_FORMATS = ("modelexpress", "mx")  # What vLLM's --load-format calls us.
_LONGEST_VALUE = 16 << 10
_taken: set[names.Note] = set()


def _or_no_limit(read: Callable[[object], float]) -> BeforeValidator:
    return BeforeValidator(lambda value: None if values.is_no_limit(value) else read(value))


def _or_none(read: Callable[[object], object]) -> BeforeValidator:
    return BeforeValidator(lambda value: None if value is None else read(value))


def _address(text: str) -> str:
    if text:
        Address.parse(text)
    return text


def _token(token: SecretStr) -> SecretStr:
    text = token.get_secret_value().strip()
    if text and not re.fullmatch(values.TOKEN_PATTERN, text):
        raise SettingsError("expected one token, in printable ASCII without spaces")
    return SecretStr(text)


_Path = Annotated[str, BeforeValidator(values.path)]
_Port = Annotated[int, BeforeValidator(values.port)]
_Seconds = Annotated[float, BeforeValidator(values.seconds)]
_Switch = Annotated[bool, BeforeValidator(values.switch)]


class StorageSettings(BaseModel):
    """Which checkpoint to read. These hold even when an invalid peer setting turns peers off."""

    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True, protected_namespaces=())
    # Only peers rely on the revision, so a bad one turns them off and does not stop the start.
    _unchecked: ClassVar[tuple[str, ...]] = ("model_revision",)

    model_revision: str = ""
    model_uri: Annotated[str, BeforeValidator(values.uri)] = ""
    storage_format: Annotated[str, BeforeValidator(values.word)] = ""
    run: str = ""
    require_peers: _Switch = False

    def __init__(self, **given: Any) -> None:
        log_ignored(log)
        variables, fields, problems = environment.variables(), type(self).model_fields, []
        sources = {field: field for field in given}
        for field in (field for field in fields if field not in given):
            older = names.OLDER_NAMES.get(field, "")
            if (name := older if older in variables else f"MX_{field.upper()}") in variables:
                sources[field], given[field] = name, variables[name]

        def refuse(field: str, cause: str) -> None:
            text = str(given[field])
            may_be_secret = "token" in field or field == "refit_store" or "@" in text or len(text) > _LONGEST_VALUE
            problems.append(f"{sources[field]}{'' if may_be_secret else f'={given[field]!r}'} is invalid: {cause}")

        for field, value in list(given.items()):
            if field not in fields:
                raise SettingsError(f"{field} is not a setting.{names.hint(field, fields)}")
            try:
                if isinstance(value, str) and field not in self._unchecked:
                    _check_text(field, value)
            except SettingsError as error:
                refuse(field, str(error))
                del given[field]
        try:
            super().__init__(**given)
        except ValidationError as invalid:
            for found in invalid.errors():
                cause = found["msg"].removeprefix("Value error, ")
                if found["loc"]:
                    refuse(str(found["loc"][0]), cause)
                elif not problems:
                    problems.append(cause)
        if problems:
            raise SettingsError("; ".join(problems))

    def refuse_run(self, engine: str) -> None:
        if self.run:
            raise SettingsError(
                f"MX_RUN is set, but only vLLM can join a run. Unset it to serve the checkpoint in {engine}."
            )


class Settings(StorageSettings):
    """Keyword arguments win over the environment: `Settings(transport="tcp")` over `MX_TRANSPORT`."""

    _unchecked = ()

    server_address: Annotated[str, AfterValidator(_address)] = ""
    auth_token: Annotated[SecretStr, AfterValidator(_token)] = SecretStr("")
    auth_token_path: _Path = ""
    service_accounts: Annotated[str, AfterValidator(values.accounts)] = ""
    token_audience: Annotated[str, AfterValidator(values.audiences)] = "modelexpress"
    kubernetes_dir: _Path = "/var/run/secrets/kubernetes.io/serviceaccount"
    tls_dir: _Path = ""
    tls_mutual: _Switch = False
    trusted_network: _Switch = False
    artifact_transfer: _Switch = False
    transport: Annotated[Literal["auto", "nixl", "tcp"], BeforeValidator(values.word)] = "auto"
    nixl_backend: Annotated[Literal["AUTO", "UCX", "LIBFABRIC"], BeforeValidator(lambda x: values.word(x).upper())] = (
        "AUTO"
    )
    worker_host: Annotated[str, AfterValidator(advertised_host)] = ""
    worker_grpc_port: _Port = 0
    worker_data_port: _Port = 0
    # These two have no default, since a load that is advancing should go on however long it takes.
    transfer_timeout: Annotated[float | None, _or_no_limit(values.seconds)] = None
    wait_timeout: Annotated[float | None, _or_no_limit(values.seconds_or_zero)] = None
    stall_timeout: _Seconds = 4
    registry_timeout: Annotated[float | None, _or_none(values.seconds)] = None
    # Kubernetes kills a pod 30 s after SIGTERM unless told otherwise, and the engine needs some of that time too.
    drain_timeout: Annotated[float, BeforeValidator(values.seconds_or_zero)] = 25
    storage_stall_timeout: _Seconds = 30
    max_upload_rate: Annotated[int, BeforeValidator(values.rate)] = 0
    topology: Annotated[str, BeforeValidator(values.topology)] = ""
    rdma_nic_pin: Annotated[str, AfterValidator(values.nics)] = ""
    heartbeat_interval_secs: _Seconds = 5
    # Three of the 30-second beats of upstream's clients.
    heartbeat_timeout_secs: _Seconds = 90
    metrics_enabled: Annotated[bool | None, _or_none(values.switch)] = None
    metrics_port: _Port = 0
    refit_device_bytes: Annotated[int, BeforeValidator(values.size_or_zero)] = 0
    refit_store: Annotated[str, BeforeValidator(values.store_url)] = ""
    cache_directory: _Path = Field("~/.cache/modelexpress/models", validate_default=True)
    log_level: Annotated[str, BeforeValidator(values.log_level)] = "INFO"

    @model_validator(mode="after")
    def _check_access(self) -> "Settings":
        if self.auth_token and self.auth_token_path:
            raise SettingsError("MX_AUTH_TOKEN and MX_AUTH_TOKEN_PATH are both set. Keep one.")
        if self.tls_mutual and not self.tls_dir:
            raise SettingsError("MX_TLS_MUTUAL needs the certificates in MX_TLS_DIR")
        if self.tls_dir and self.server_address.lower().startswith("http://"):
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

    @property
    def accounts(self) -> list[str]:
        return values.items(self.service_accounts)

    @property
    def audiences(self) -> list[str]:
        return values.items(self.token_audience)

    @property
    def labels(self) -> dict[str, str]:
        return dict(pair.split("=") for pair in self.topology.split(",") if pair)

    def port_for_metrics(self, default: int) -> int | None:
        """Naming a port turns metrics on, unless they are expressly off."""
        enabled = bool(self.metrics_port) if self.metrics_enabled is None else self.metrics_enabled
        return self.metrics_port or default if enabled else None


VARIABLES = frozenset({f"MX_{field.upper()}" for field in Settings.model_fields} | set(names.OLDER_NAMES.values()))


def take_ignored(least_level: int = logging.NOTSET) -> list[names.Note]:
    """What is to be said of variables that do nothing. Each note is handed out once in a process."""
    notes = names.ignored(VARIABLES | {"MX_METADATA_BACKEND"})
    notes = [note for note in notes if note.level >= least_level and note not in _taken]
    _taken.update(notes)
    return notes


def log_ignored(logger: logging.Logger) -> None:
    for note in take_ignored(logger.getEffectiveLevel()):
        logger.log(note.level, "%s", note.text)


def _check_text(field: str, text: str) -> None:
    if len(text) > _LONGEST_VALUE:
        raise SettingsError(f"expected at most {_LONGEST_VALUE:,} characters")
    environment.require_expanded(text, is_random=field == "auth_token")
    if field != "model_revision" and re.search(r"\s#(\s|$)", text):
        raise SettingsError("it ends in a comment, which an env file allows only on a line of its own")
