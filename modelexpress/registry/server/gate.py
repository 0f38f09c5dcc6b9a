"""What every call to the registry passes through: the token check, error statuses and metrics."""

import functools
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc

from modelexpress.access import tokens
from modelexpress.access.accounts import ApiServer, claims
from modelexpress.access.reviews import Reviews
from modelexpress.errors import FilesError, LimitError, ReviewError, StoreError
from modelexpress.registry.server import metrics
from modelexpress.settings import Settings

_CODES: dict[type[Exception], grpc.StatusCode] = {
    StoreError: grpc.StatusCode.UNAVAILABLE,
    LimitError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    FilesError: grpc.StatusCode.NOT_FOUND,
}


class Gate(grpc.aio.ServerInterceptor):
    """Health and reflection stay open, so that probes need no secret."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._handlers: dict[str, Any] = {}
        self._is_open = not (settings.accounts or tokens.tokens(settings))
        self._reviews = None
        if settings.accounts:
            self._reviews = Reviews(settings, functools.partial(_counted_review, ApiServer(settings)))

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        path = details.method
        if path not in self._handlers:
            handler = await continuation(details)
            if handler is None or path.startswith("/grpc."):
                return handler
            self._handlers[path] = _answering(path.rpartition("/")[2], handler)
        handler, token = self._handlers[path], tokens.shown(details.invocation_metadata)
        if self._is_open or (self._reviews and self._reviews.is_accepted(token)):
            return handler
        if tokens.is_ours(token, self._settings):
            return handler
        # As a stream, so that a stranger's message is never read into memory.
        admit = functools.partial(self._request_if_accepted, path.rpartition("/")[2], token)
        serializers = handler.request_deserializer, handler.response_serializer

        async def answer(requests: AsyncIterator[object], context: Any) -> object:
            return await handler.unary_unary(await admit(requests, context), context)

        async def stream(requests: AsyncIterator[object], context: Any) -> AsyncIterator[object]:
            async for response in handler.unary_stream(await admit(requests, context), context):
                yield response

        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(stream, *serializers)
        return grpc.stream_unary_rpc_method_handler(answer, *serializers)

    async def _request_if_accepted(
        self, method: str, token: str, requests: AsyncIterator[object], context: Any
    ) -> object:
        code, refusal = grpc.StatusCode.UNAUTHENTICATED, tokens.REFUSAL
        if self._reviews:
            try:
                refusal = await self._reviews.refusal(token, host=context.peer().rpartition(":")[0])
            except ReviewError as error:
                code, refusal = grpc.StatusCode.UNAVAILABLE, str(error)
        elif claims(token):
            refusal = "the token is a ServiceAccount's, and the registry has no MX_SERVICE_ACCOUNTS"
        if not refusal:
            async for request in requests:
                return request
            code, refusal = grpc.StatusCode.INVALID_ARGUMENT, "the call has no request"
        metrics.CALLS.labels(method, code.name).inc()
        return await context.abort(code, refusal)


def _counted_review(api_server: ApiServer, token: str) -> str:
    result = "failed"
    try:
        refusal = api_server.review(token)
        result = "refused" if refusal else "accepted"
        return refusal
    finally:
        metrics.REVIEWS.labels(result).inc()


def _answering(method: str, handler: Any) -> Any:
    succeeded, seconds = metrics.CALLS.labels(method, "OK"), metrics.SECONDS.labels(method)

    async def refuse(error: Exception, context: Any) -> None:
        code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
        metrics.CALLS.labels(method, code.name).inc()
        await context.abort(code, str(error))

    async def answer(request: object, context: Any) -> object:
        started = time.monotonic()
        try:
            response = await handler.unary_unary(request, context)
        except tuple(_CODES) as error:
            await refuse(error, context)
        succeeded.inc()
        seconds.observe(time.monotonic() - started)
        return response

    async def stream(request: object, context: Any) -> AsyncIterator[object]:
        try:
            async for response in handler.unary_stream(request, context):
                yield response
        except tuple(_CODES) as error:
            await refuse(error, context)
        succeeded.inc()

    serializers = handler.request_deserializer, handler.response_serializer
    if handler.response_streaming:
        return grpc.unary_stream_rpc_method_handler(stream, *serializers)
    return grpc.unary_unary_rpc_method_handler(answer, *serializers)
