"""What every call to the registry passes through: the token check, error statuses and metrics."""

import functools
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc

from modelexpress.access import tokens
from modelexpress.access.accounts import ApiServer, claims
from modelexpress.access.reviews import Reviews
from modelexpress.errors import LimitError, ReviewError, StoreError
from modelexpress.registry.server import metrics
from modelexpress.settings import Settings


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
        answer = functools.partial(self._answer_if_accepted, path.rpartition("/")[2], handler, token)
        return grpc.stream_unary_rpc_method_handler(answer, handler.request_deserializer, handler.response_serializer)

    async def _answer_if_accepted(
        self, method: str, handler: Any, token: str, requests: AsyncIterator[object], context: Any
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
                return await handler.unary_unary(request, context)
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
