"""What every call to the registry passes through: the token check, error statuses and metrics."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from modelexpress.access import tokens
from modelexpress.errors import LimitError, StoreError
from modelexpress.registry.server import metrics
from modelexpress.settings import Settings


class Gate(grpc.aio.ServerInterceptor):
    """Health and reflection stay open, so that probes need no secret."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._handlers: dict[str, Any] = {}

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        path = details.method
        if path not in self._handlers:
            handler = await continuation(details)
            if handler is None or path.startswith("/grpc."):
                return handler
            self._handlers[path] = _answering(path.rpartition("/")[2], handler)
        if tokens.is_allowed(self._settings, details.invocation_metadata):
            return self._handlers[path]
        metrics.CALLS.labels(path.rpartition("/")[2], "UNAUTHENTICATED").inc()
        # As a stream, so that a stranger's message is never read into memory.
        return grpc.stream_unary_rpc_method_handler(_refuse)


async def _refuse(requests: object, context: Any) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, tokens.REFUSAL)


def _answering(method: str, handler: Any) -> Any:
    succeeded, seconds = metrics.CALLS.labels(method, "OK"), metrics.SECONDS.labels(method)

    async def answer(request: object, context: Any) -> object:
        started = time.monotonic()
        try:
            response = await handler.unary_unary(request, context)
        except (StoreError, LimitError) as error:
            code = grpc.StatusCode.UNAVAILABLE if isinstance(error, StoreError) else grpc.StatusCode.RESOURCE_EXHAUSTED
            metrics.CALLS.labels(method, code.name).inc()
            await context.abort(code, str(error))
        succeeded.inc()
        seconds.observe(time.monotonic() - started)
        return response

    return grpc.unary_unary_rpc_method_handler(answer, handler.request_deserializer, handler.response_serializer)
