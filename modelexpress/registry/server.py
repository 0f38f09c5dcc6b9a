"""Runs the registry."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from modelexpress import p2p_pb2, p2p_pb2_grpc
from modelexpress.errors import RegistryError
from modelexpress.registry.rpc import REFUSED_TOKEN, SERVER_OPTIONS, is_allowed
from modelexpress.registry.service import P2pService
from modelexpress.registry.store import MemoryStore, Store
from modelexpress.registry.swarm import SwarmService
from modelexpress.settings import Address, Settings
from modelexpress.wire import swarm_pb2, swarm_pb2_grpc

_P2P = p2p_pb2.DESCRIPTOR.services_by_name["P2pService"].full_name
_SWARM = swarm_pb2.DESCRIPTOR.services_by_name["SwarmService"].full_name
_SWEEP_SECONDS = 60
_GRACE_SECONDS = 2


class _TokenCheck(grpc.aio.ServerInterceptor):
    """Health and reflection stay open, so that probes need no secret."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        if details.method.startswith("/grpc.") or is_allowed(self._settings, details.invocation_metadata):
            return await continuation(details)
        return grpc.unary_unary_rpc_method_handler(self._refuse)

    @staticmethod
    async def _refuse(request: object, context: Any) -> None:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, REFUSED_TOKEN)


@contextlib.asynccontextmanager
async def serving(address: Address, store: Store, settings: Settings) -> AsyncIterator[Address]:
    """Yields the address in use, which has a real port if `address` has port 0."""
    service = P2pService(store, settings.heartbeat_timeout_secs)
    swarm = SwarmService(store)
    health_service = health.aio.HealthServicer()
    server = grpc.aio.server(interceptors=[_TokenCheck(settings)], options=SERVER_OPTIONS)
    p2p_pb2_grpc.add_P2pServiceServicer_to_server(service, server)  # type: ignore[arg-type]
    swarm_pb2_grpc.add_SwarmServiceServicer_to_server(swarm, server)  # type: ignore[arg-type]
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    reflection.enable_server_reflection([_P2P, _SWARM, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    try:
        port = server.add_insecure_port(str(address))
    except RuntimeError:
        raise RegistryError(
            f"cannot listen on {address}: the port is in use, or the address is not this host's. "
            "Choose another with --host and --port."
        ) from None
    await server.start()
    await health_service.set(_P2P, health_pb2.HealthCheckResponse.SERVING)
    sweeper = asyncio.create_task(_sweep(service, swarm))
    try:
        yield address._replace(port=port)
    finally:
        sweeper.cancel()
        await health_service.enter_graceful_shutdown()
        await server.stop(_GRACE_SECONDS)


async def _sweep(service: P2pService, swarm: SwarmService) -> NoReturn:
    while True:
        await asyncio.sleep(_SWEEP_SECONDS)
        await service.sweep()
        await swarm.sweep()


@contextlib.contextmanager
def embedded(settings: Settings) -> Iterator[Address]:
    """A registry on a free loopback port, in a thread of this process."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="mx-registry", daemon=True)
    thread.start()
    stack = contextlib.AsyncExitStack()
    try:
        start = stack.enter_async_context(serving(Address("127.0.0.1", 0), MemoryStore(), settings))
        yield asyncio.run_coroutine_threadsafe(start, loop).result()
    finally:
        asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
