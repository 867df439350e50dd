"""The ASGI application: who may call, how much may wait, and the end of a request whose client has left."""

import asyncio
import hmac
import json
import re
import socket
from contextlib import aclosing
from weakref import WeakSet

import uvicorn
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tpullm.tools.openai_api.errors import ApiError
from tpullm.tools.openai_api.exchange import JSON, Exchange
from tpullm.tools.openai_api.limits import Limits, Place, Queue, refuse_long_lists
from tpullm.tools.openai_api.service import Call, Service

_LOOPBACK_HOST = re.compile(r"(localhost|127(\.[0-9]{1,3}){3}|\[::1\])(:[0-9]+)?", re.IGNORECASE)
_SHUTDOWN_SECONDS = 10
_KEEP_ALIVE_SECONDS = 75
"""Longer than clients keep an idle connection, or one could send a request just as the server closes it."""


class Server(uvicorn.Server):
    def __init__(self, service: Service, api_key: str | None, limits: Limits) -> None:
        self._application = Application(service, api_key, limits)
        config = uvicorn.Config(
            self._application,
            lifespan="off",
            ws="none",
            log_level="warning",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """End the requests with an error first, since uvicorn would wait for them and then cut them off."""
        for exchange in self._application.exchanges:
            exchange.fail(ApiError(503, "the server is shutting down"))
        await super().shutdown(sockets)


class Application:
    def __init__(self, service: Service, api_key: str | None, limits: Limits) -> None:
        self._service, self._api_key, self._limits = service, api_key, limits
        self._queue = Queue(limits)
        self.exchanges: WeakSet[Exchange] = WeakSet()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            self._check_caller(request.headers)
            if request.method == "POST":
                return await self._post(request, send)
            content = json.dumps(self._service.get(request.method, scope["path"]))
            response = Response(content, media_type=JSON)
        except ApiError as error:
            retry = {"retry-after": "1"} if error.status == 429 else {}
            response = Response(error.encoded(), error.status, retry, JSON)
        except ClientDisconnect:
            return
        await response(scope, receive, send)

    def _check_caller(self, headers: Headers) -> None:
        # A browser names the page behind every POST, and a page cannot stop it.
        if "origin" in headers:
            raise ApiError(403, "this server takes no request from a web page")
        if self._api_key is None:
            # A page can have its own name resolve to loopback, but that name is then in Host.
            if not _LOOPBACK_HOST.fullmatch(headers.get("host", "")):
                raise ApiError(403, "without --api-key, this server answers only as localhost or 127.0.0.1")
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(key.encode("latin-1"), self._api_key.encode())
        if scheme.lower() != "bearer" or not is_right:
            raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")

    async def _post(self, request: Request, send: Send) -> None:
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != JSON:
            raise ApiError(415, f"the Content-Type must be {JSON}")
        with Place(self._queue) as place:
            place.grow("samples", 1)
            call = Call.parse(request.scope["path"], await self._body(request, place))
            refuse_long_lists(call.fields)
            place.grow("samples", call.num_samples)
            exchange = await asyncio.to_thread(self._service.post, call)
            self.exchanges.add(exchange)
            await _send_unless_client_leaves(exchange, request.receive, send)

    async def _body(self, request: Request, place: Place) -> bytes:
        most, seconds = self._limits.max_body_bytes, self._limits.body_seconds
        too_large = ApiError(413, f"the body is over the limit of {most:,} bytes")
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(seconds):
                async for chunk in request.stream():
                    if len(body) + len(chunk) > most:
                        raise too_large
                    place.grow("bytes", len(body) + len(chunk))
                    body += chunk
        except TimeoutError:
            raise ApiError(408, f"the body had not arrived after {seconds:g} seconds") from None
        return bytes(body)


async def _send_unless_client_leaves(exchange: Exchange, receive: Receive, send: Send) -> None:
    # The body has been read, so all that can still be received is the client's leaving.
    sending, leaving = asyncio.create_task(_send(exchange, send)), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        sending.cancel()
    if sending.done():
        sending.result()


async def _send(exchange: Exchange, send: Send) -> None:
    async with aclosing(exchange.async_pieces()) as pieces:
        first = await anext(pieces)
        headers = [(b"content-type", exchange.media_type.encode()), (b"cache-control", b"no-store")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": first, "more_body": True})
        async for piece in pieces:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body"})
