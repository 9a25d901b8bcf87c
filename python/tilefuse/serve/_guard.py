"""What every request passes through: who may ask, how much, and for how long."""

from __future__ import annotations

import asyncio
import hmac
import ipaddress
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tilefuse.serve._errors import HttpError, http_error, is_kserve
from tilefuse.serve._metrics import Metrics

_BODY_SECONDS = 60
_TEXT_BODY_BYTES, _TENSOR_BODY_BYTES = 2 << 20, 64 << 20
# For probes, and the page that asks for the key.
_OPEN_PATHS = {"/", "/chat.js", "/chat.css", "/health", "/v2/health/live", "/v2/health/ready"}
_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = [(b"content-security-policy", _POLICY), (b"x-content-type-options", b"nosniff")]


@dataclass(frozen=True)
class Access:
    api_key: str | None
    hosts: Collection[str]
    """Besides localhost, loopback addresses and the address that a connection came to."""
    max_requests: int
    max_body_bytes: int | None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Guard:
    """It reads the whole body, and cancels the endpoint when its client leaves.

    An endpoint puts what must then be released on the ExitStack `request.state.cleanup`.
    """

    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics) -> None:
        self._app, self._access, self._metrics = app, access, metrics
        self._requests = 0
        metrics.requests_open.set_function(lambda: self._requests)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_started = False

        async def send_with_headers(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started = True
                self._metrics.responses.labels(message["status"]).inc()
                message = {**message, "headers": [*message["headers"], *_HEADERS]}
            await send(message)

        request = Request(scope, receive)
        try:
            with ExitStack() as request.state.cleanup:
                self._check_caller(request)
                body = b""
                if request.method == "POST":
                    self._take_place(request.state.cleanup)
                    body = await asyncio.wait_for(self._read_body(request), _BODY_SECONDS)
                await self._run_until_disconnect(scope, body, receive, send_with_headers)
        except ClientDisconnect:
            pass
        except (Exception, asyncio.CancelledError) as error:
            if not has_started:
                await _failure(error).response(scope["path"])(scope, receive, send_with_headers)

    def _check_caller(self, request: Request) -> None:
        # A site can point its own name at this address, but the browser then sends that name.
        host = request.headers.get("host", "").lower()
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            name = ""
        own = "localhost", request.scope["server"][0], *self._access.hosts
        if not (is_loopback(name) or name in own):
            raise HttpError(421, f"this server does not answer to the host {host!r}; see --allow-host")
        if request.headers.get("origin", f"http://{host}").lower() not in (
            f"http://{host}",
            f"https://{host}",
        ):
            raise HttpError(403, "requests from other origins are not allowed")
        if self._access.api_key is None or request.scope["path"] in _OPEN_PATHS:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(key.encode("latin-1"), self._access.api_key.encode())
        if scheme.lower() != "bearer" or not is_right:
            problem = "send the API key in the header 'Authorization: Bearer KEY'"
            raise HttpError(401, problem, code="invalid_api_key")

    def _take_place(self, cleanup: ExitStack) -> None:
        if self._requests >= self._access.max_requests:
            raise HttpError(429, f"the queue is full, with {self._requests} requests", code="queue_full")
        self._requests += 1
        cleanup.callback(self._leave_place)

    def _leave_place(self) -> None:
        self._requests -= 1

    async def _read_body(self, request: Request) -> bytes:
        if request.headers.get("content-encoding", "identity") != "identity":
            raise HttpError(415, "compressed bodies are not supported")
        usual = _TENSOR_BODY_BYTES if is_kserve(request.scope["path"]) else _TEXT_BODY_BYTES
        limit, body = self._access.max_body_bytes or usual, bytearray()
        too_large = HttpError(413, f"the body has over {limit} bytes; see --max-body-bytes")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
        return bytes(body)

    async def _run_until_disconnect(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})
        endpoint = asyncio.ensure_future(self._app(scope, messages.get, send))

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            endpoint.cancel()

        watcher = asyncio.create_task(watch())
        try:
            await asyncio.wait([endpoint])
            if not endpoint.cancelled():
                endpoint.result()
        finally:
            endpoint.cancel()
            watcher.cancel()


def _failure(error: Exception | asyncio.CancelledError) -> HttpError:
    if isinstance(error, asyncio.CancelledError):  # By uvicorn, when the time to drain is up.
        return HttpError(503, "the server is shutting down")
    if isinstance(error, asyncio.TimeoutError):
        return HttpError(408, f"the body took over {_BODY_SECONDS} s")
    return http_error(error)
