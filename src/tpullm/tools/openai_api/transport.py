"""The `openai` package's client, on a transport that calls an engine in this process."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from typing import Any

import httpx2
import openai

from tpullm.engine.engine import Engine
from tpullm.tools.openai_api.errors import ApiError, as_api_errors
from tpullm.tools.openai_api.exchange import JSON
from tpullm.tools.openai_api.service import Call, Service


def new_client(engine: Engine, service: Service, asynchronous: bool) -> openai.OpenAI | openai.AsyncOpenAI:
    # No name under .invalid resolves, so a framework that copies only the URL reaches nobody.
    options: dict[str, Any] = {"base_url": "http://tpullm.invalid/v1", "api_key": "unused"}
    # An engine's error does not pass, and a long wait is only a long queue.
    options |= {"max_retries": 0, "timeout": None}
    transport = _Transport(engine, service)
    if asynchronous:
        return openai.AsyncOpenAI(http_client=httpx2.AsyncClient(transport=transport), **options)
    return openai.OpenAI(http_client=httpx2.Client(transport=transport), **options)


class _Transport(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    def __init__(self, engine: Engine, service: Service) -> None:
        self._core, self._service = engine.core, service

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        try:
            if request.method != "POST":
                return _whole(200, json.dumps(self._service.get(request.method, request.url.path)).encode())
            with as_api_errors(400), self._core.guard.call("openai_client"):
                if self._core.guard.outer_calls():  # The stepper would wait for this thread for ever.
                    raise ApiError(400, str(self._core.guard.refusal()))
            exchange = self._service.post(Call.parse(request.url.path, request.read()))
            pieces = exchange.pieces(_timeout(request))
            return _streamed(exchange.media_type, _Pieces(next(pieces), pieces))
        except ApiError as error:
            return _whole(error.status, error.encoded())
        except TimeoutError:
            raise _timed_out() from None

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        try:
            if request.method != "POST":
                return self.handle_request(request)
            call = Call.parse(request.url.path, await request.aread())
            exchange = await asyncio.to_thread(self._service.post, call)
            pieces = exchange.async_pieces(_timeout(request))
            return _streamed(exchange.media_type, _AsyncPieces(await anext(pieces), pieces))
        except ApiError as error:
            return _whole(error.status, error.encoded())
        except TimeoutError:
            raise _timed_out() from None


class _Pieces(httpx2.SyncByteStream):
    def __init__(self, first: bytes, rest: Generator[bytes, None, None]) -> None:
        self._first, self._rest = first, rest

    def __iter__(self) -> Iterator[bytes]:
        yield self._first
        try:
            yield from self._rest
        except TimeoutError:
            raise _timed_out() from None

    def close(self) -> None:
        self._rest.close()


class _AsyncPieces(httpx2.AsyncByteStream):
    def __init__(self, first: bytes, rest: AsyncGenerator[bytes, None]) -> None:
        self._first, self._rest = first, rest

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield self._first
        try:
            async for piece in self._rest:
                yield piece
        except TimeoutError:
            raise _timed_out() from None

    async def aclose(self) -> None:
        await self._rest.aclose()


def _whole(status: int, content: bytes) -> httpx2.Response:
    return httpx2.Response(status, headers={"content-type": JSON}, content=content)


def _streamed(media_type: str, pieces: _Pieces | _AsyncPieces) -> httpx2.Response:
    return httpx2.Response(200, headers={"content-type": media_type}, stream=pieces)


def _timeout(request: httpx2.Request) -> float | None:
    return request.extensions.get("timeout", {}).get("read")


def _timed_out() -> httpx2.ReadTimeout:
    return httpx2.ReadTimeout("the engine had not answered in time, so the request was aborted")
