"""Names versions. Their records stay in this client, since rollouts ask the trainer and not a server."""

import contextlib
import time
from dataclasses import dataclass, replace

from modelexpress.errors import RefitError
from modelexpress.identity.source import short_digest
from modelexpress.refit import names
from modelexpress.refit.run.run import Run
from modelexpress.serve.worker import Worker
from modelexpress.settings import DEFAULT_REGISTRY_PORT, Settings
from modelexpress_rl.values import ObjectStorageSource, WeightPayloadFormat, WeightVersionRef, WeightVersionState


def address_of(server_url: str | None) -> str:
    return server_url or Settings().server_address or f"localhost:{DEFAULT_REGISTRY_PORT}"


@dataclass(frozen=True)
class WeightVersion:
    version_id: str
    model_name: str
    payload_format: WeightPayloadFormat
    base_version_id: str | None
    object_storage: ObjectStorageSource | None
    expected_source_slots: tuple[str, ...]
    layout_signature: str
    state: WeightVersionState
    created_at_unix_ms: int

    @property
    def ref(self) -> WeightVersionRef:
        return WeightVersionRef(self.version_id)


class ModelExpressControlClient:
    def __init__(self, server_url: str | None = None) -> None:
        self.server_url = address_of(server_url)
        self._settings = Settings(server_address=self.server_url, transport="tcp")
        self._worker: Worker | None = None
        self._versions: dict[str, WeightVersion] = {}

    @classmethod
    def connect(cls, *, server_url: str | None = None, rpc_timeout_seconds: float = 30) -> "ModelExpressControlClient":
        return cls(server_url)

    def __enter__(self) -> "ModelExpressControlClient":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def create_weight_version(
        self,
        *,
        model_name: str,
        idempotency_key: str,
        payload_format: WeightPayloadFormat,
        expected_source_slots: list[str] | None = None,
        uid: str | None = None,
        base_version_id: str | None = None,
        object_storage: ObjectStorageSource | None = None,
        state: WeightVersionState = WeightVersionState.STAGING,
    ) -> WeightVersion:
        """One key gives one id, in any process."""
        version_id = names.checked("uid", uid or short_digest(repr((model_name, idempotency_key))))
        slots, now = tuple(expected_source_slots or ()), int(time.time() * 1000)
        made = WeightVersion(
            version_id, model_name, payload_format, base_version_id, object_storage, slots, "", state, now
        )
        return self._versions.setdefault(version_id, made)

    def get_weight_version(self, version_id: str) -> WeightVersion:
        """A version in the trainer's memory is ready once every rank has published it."""
        version = self._known(version_id)
        if version.state is WeightVersionState.STAGING and not version.object_storage:
            self._worker = self._worker or Worker(self._settings)
            run = Run(names.run_of_model(version.model_name), self._worker)
            with contextlib.suppress(RefitError):
                if (status := run.leaders_status()) and status.version == version_id:
                    signature = run.find(version_id).catalog.forms_digest
                    self._versions[version_id] = replace(
                        version, state=WeightVersionState.READY, layout_signature=signature
                    )
        return self._versions[version_id]

    def update_weight_version_state(self, version_id: str, state: WeightVersionState) -> WeightVersion:
        self._versions[version_id] = replace(self._known(version_id), state=WeightVersionState(state))
        return self._versions[version_id]

    def delete_weight_version(self, version_id: str) -> WeightVersion:
        return self.update_weight_version_state(version_id, WeightVersionState.RELEASING)

    def _known(self, version_id: str) -> WeightVersion:
        if version_id not in self._versions:
            raise RefitError(f"this client has not created version {version_id!r}. Ask the client that did.")
        return self._versions[version_id]

    def close(self) -> None:
        if worker := self._worker:
            self._worker = None
            worker.close()
