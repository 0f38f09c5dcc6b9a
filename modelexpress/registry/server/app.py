"""Runs the registry."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import NoReturn

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from modelexpress import limits, p2p_pb2, p2p_pb2_grpc
from modelexpress.access.hosts import require_may_listen
from modelexpress.errors import RegistryError, StoreError
from modelexpress.registry.models.service import ModelService
from modelexpress.registry.rpc import add_port, server_options
from modelexpress.registry.server import metrics
from modelexpress.registry.server.gate import Gate
from modelexpress.registry.server.keys import KeyService
from modelexpress.registry.server.records import P2pService
from modelexpress.registry.server.swarms import SwarmService
from modelexpress.registry.stores.contract import Store
from modelexpress.registry.stores.memory_store import MemoryStore
from modelexpress.settings import Address, Settings
from modelexpress.swarm.recovery import Recovery
from modelexpress.swarm.timing import heartbeat_delay, report_delay
from modelexpress.wire import access_pb2_grpc, model_pb2_grpc, swarm_pb2, swarm_pb2_grpc

log = logging.getLogger(__name__)

_P2P = p2p_pb2.DESCRIPTOR.services_by_name["P2pService"].full_name
_SWARM = swarm_pb2.DESCRIPTOR.services_by_name["SwarmService"].full_name
# Stays healthy through a store outage, which restarting the registry would not cure.
_LIVENESS = "liveness"
_CHECK_SECONDS = 0.5
_SWEEP_SECONDS = 60
_GRACE_SECONDS = 2
# A worker whose host vanishes closes no connection. With this, it is unlisted within ten seconds all the same.
_PING_SECONDS = 4


@contextlib.asynccontextmanager
async def serving(address: Address, store: Store, settings: Settings) -> AsyncIterator[Address]:
    """Yields the address in use, which has a real port if `address` has port 0. Closes the store."""
    require_may_listen(address.host, settings)
    keeper = _Keeper(store, settings.heartbeat_timeout_secs)
    server = grpc.aio.server(interceptors=[Gate(settings)], options=server_options(limits.MESSAGE_BYTES, _PING_SECONDS))
    p2p_pb2_grpc.add_P2pServiceServicer_to_server(keeper.service, server)  # type: ignore[arg-type]
    swarm_pb2_grpc.add_SwarmServiceServicer_to_server(keeper.swarm, server)  # type: ignore[arg-type]
    access_pb2_grpc.add_KeyServiceServicer_to_server(KeyService(store, settings), server)  # type: ignore[arg-type]
    models = ModelService(Path(settings.cache_directory).expanduser().absolute())
    model_pb2_grpc.add_ModelServiceServicer_to_server(models, server)  # type: ignore[arg-type]
    health_pb2_grpc.add_HealthServicer_to_server(keeper.health, server)
    reflection.enable_server_reflection([_P2P, _SWARM, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    try:
        port = add_port(server, address, settings)
    except RuntimeError:
        raise RegistryError(
            f"cannot listen on {address}: the port is in use, or the address is not this host's. "
            "Choose another with --host and --port."
        ) from None
    await keeper.health.set(_LIVENESS, health_pb2.HealthCheckResponse.SERVING)
    await keeper.look()
    if address.port:  # On a port that was chosen just now, no earlier registry can have had workers.
        keeper.recovery.begin()
    await server.start()
    keeping = asyncio.create_task(keeper.run())
    try:
        yield address._replace(port=port)
    finally:
        keeping.cancel()
        await keeper.health.enter_graceful_shutdown()
        keeper.swarm.stopping.set()
        await server.stop(_GRACE_SECONDS)
        await keeper.swarm.close()
        await models.downloads.close()
        await store.close()


class _Keeper:
    """Keeps the services in step with the store's health and size, and sweeps it."""

    def __init__(self, store: Store, heartbeat_timeout: float) -> None:
        self.health = health.aio.HealthServicer()
        self.recovery = Recovery(time.monotonic)
        self.service = P2pService(store, heartbeat_timeout, self.recovery)
        self.swarm = SwarmService(store, self.recovery)
        self._store, self._heartbeat_timeout = store, heartbeat_timeout
        self._was_up = True
        self._swept_at = time.monotonic()

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            await self.look()

    async def look(self) -> None:
        self.recovery.is_under_way()  # Shows it that we are running.
        try:
            # First, since a store that is out of memory takes nothing but deletions.
            if time.monotonic() - self._swept_at > _SWEEP_SECONDS:
                self._swept_at = time.monotonic()
                await self.service.sweep(keep_stale=self._was_up)
                await self._store.forget_swarms()
            await self._store.check()
            metrics.RECORDS.set(records := await self._store.count())
            delay = heartbeat_delay(records, is_behind=self.swarm.is_behind)
            self.swarm.heartbeat_delay = min(delay, self._heartbeat_timeout / 3)
            self.swarm.report_delay = report_delay(await self._store.count_loads())
            if not self._was_up:
                log.info("the store is back")
                self.recovery.begin()
            self._was_up = True
        except StoreError as error:
            if self._was_up:
                log.error("the registry is unavailable, and keeps trying: %s", error)
            self._was_up = False
        metrics.STORE_UP.set(self._was_up)
        answers = health_pb2.HealthCheckResponse
        for name in ("", _P2P, _SWARM):
            await self.health.set(name, answers.SERVING if self._was_up else answers.NOT_SERVING)


@contextlib.contextmanager
def embedded(settings: Settings, host: str = "127.0.0.1") -> Iterator[Address]:
    """A registry on a free port, in a thread of this process."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="mx-registry", daemon=True)
    thread.start()
    stack = contextlib.AsyncExitStack()
    settings = settings.model_copy(update={"service_accounts": ""})  # Those are for the fleet's registry.
    try:
        start = stack.enter_async_context(serving(Address(host, 0), MemoryStore(), settings))
        yield asyncio.run_coroutine_threadsafe(start, loop).result()
    finally:
        asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
