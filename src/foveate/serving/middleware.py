"""ASGI middleware that rejects a request before its body is stored or parsed."""

import asyncio
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from http import HTTPStatus

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foveate.serving import access
from foveate.serving.limits import RequestLimits

_UPLOAD_IDLE_TIMEOUT_SECONDS = 30
_CONTENT_SECURITY_POLICY = (
    "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; frame-ancestors 'none'"
)


def create_error_response(
    status: int, message: str, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    return JSONResponse({"error": message}, status, headers)


@dataclass
class AccessMiddleware:
    """Rejects other websites, and requires any `token` outside `public_paths`."""

    app: ASGIApp
    token: str | None
    public_paths: Collection[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Content-Security-Policy"] = _CONTENT_SECURITY_POLICY
            await send(message)

        rejection = None if scope["type"] == "lifespan" else self._get_rejection(scope)
        await (rejection or self.app)(scope, receive, send_with_policy)

    def _get_rejection(self, scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        # A website cannot know the token, so a server that has one accepts any host name.
        is_allowed_host = self.token or access.is_loopback_authority(host)
        if not (is_allowed_host and access.is_same_origin(headers.get("origin"), host)):
            message = "the Host or Origin header is not this server's"
            return create_error_response(HTTPStatus.FORBIDDEN, message)
        if not self.token or scope["path"] in self.public_paths:
            return None
        if access.has_bearer_token(headers.get("authorization", ""), self.token):
            return None
        message = "the token is missing or incorrect. Send the header Authorization: Bearer TOKEN."
        challenge = {"WWW-Authenticate": "Bearer"}
        return create_error_response(HTTPStatus.UNAUTHORIZED, message, challenge)


@dataclass
class LimitMiddleware:
    """Enforces the `limits` on a body's size and on the number of POST requests in progress."""

    app: ASGIApp
    limits: RequestLimits
    _request_count: int = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        is_queued = scope["method"] == "POST"
        if is_queued and self._request_count >= self.limits.max_queue:
            message = f"the queue is full, at --max-queue {self.limits.max_queue}. Retry later."
            status = HTTPStatus.SERVICE_UNAVAILABLE
            await create_error_response(status, message, {"Retry-After": "1"})(scope, receive, send)
            return
        self._request_count += is_queued
        try:
            await self.app(scope, self._limit_body(scope, receive), send)
        finally:
            self._request_count -= is_queued

    def _limit_body(self, scope: Scope, receive: Receive) -> Receive:
        """Return a `receive` that raises for a stalled or oversized body, chunked or not."""
        declared_count = int(Headers(scope=scope).get("content-length", 0))
        received_count, has_more_body = 0, True

        async def receive_within_limits() -> Message:
            nonlocal received_count, has_more_body
            if not has_more_body:  # A streaming response is waiting for the client to disconnect.
                return await receive()
            self._check_byte_count(declared_count)
            try:
                async with asyncio.timeout(_UPLOAD_IDLE_TIMEOUT_SECONDS):
                    message = await receive()
            except TimeoutError:
                detail = f"the upload sent nothing for {_UPLOAD_IDLE_TIMEOUT_SECONDS} seconds."
                headers = {"Connection": "close"}
                raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, detail, headers) from None
            received_count += len(message.get("body", b""))
            has_more_body = message.get("more_body", False)
            self._check_byte_count(received_count)
            return message

        return receive_within_limits

    def _check_byte_count(self, byte_count: int) -> None:
        if byte_count > self.limits.max_byte_count:
            detail = (
                f"the request has more than {self.limits.max_megabytes:g} MB, the server's limit. "
                "Send a smaller file, or raise --max-megabytes."
            )
            raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, detail)
