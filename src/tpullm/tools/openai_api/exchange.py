"""One call, from its requests to the last byte of its response."""

import asyncio
import json
from collections.abc import AsyncGenerator, Generator, MutableMapping, Sequence
from concurrent.futures import Future
from contextlib import closing

from tpullm.engine.drivers.background import Job, Stepper
from tpullm.errors import RequestError
from tpullm.outputs import RequestOutput
from tpullm.tools.openai_api.errors import ApiError, as_api_errors
from tpullm.tools.openai_api.request import Body, Heading, OpenAIRequest, Stream, first_error

JSON, EVENTS = "application/json", "text/event-stream"


class Exchange:
    """Its pieces run the requests as they are read, and abort them when closed.

    An error before the first piece is raised as ApiError, and a later one is the stream's last event.
    """

    def __init__(
        self,
        stepper: Stepper,
        request: OpenAIRequest,
        heading: Heading,
        stream: Stream | None,
        outputs: MutableMapping[str, list[RequestOutput]] | None,
    ) -> None:
        self._stepper, self._request, self._heading = stepper, request, heading
        self._stream, self._outputs = stream, outputs
        self._job = Job(request.specs, is_streamed=stream is not None)
        self._has_begun = self._is_over = False
        self.media_type = EVENTS if stream else JSON

    def pieces(self, timeout: float | None) -> Generator[bytes, None, None]:
        """Yield the response's body. Raise TimeoutError if the engine gives no news for `timeout` seconds."""
        with closing(self._job):
            while not self._is_over:
                future = self._stepper.outputs(self._job)
                future.exception(timeout)
                yield self._piece(future)

    async def async_pieces(self, timeout: float | None = None) -> AsyncGenerator[bytes, None]:
        with closing(self._job):
            while not self._is_over:
                future = self._stepper.outputs(self._job)
                async with asyncio.timeout(timeout):
                    await asyncio.gather(asyncio.wrap_future(future), return_exceptions=True)
                # A whole response may have a million logprobs, and would hold up the event loop.
                yield self._piece(future) if self._stream else await asyncio.to_thread(self._piece, future)

    def fail(self, error: ApiError) -> None:
        """Abort the requests, and end the response with this error."""
        self._job.close(error)

    def _piece(self, future: Future[list[RequestOutput]]) -> bytes:
        try:
            with as_api_errors(500):
                piece = self._encoded(future.result())
        except ApiError as error:
            if not (self._stream and self._has_begun):
                raise
            self._is_over = True
            return _server_sent(self._stream.failure(error.fields))
        self._has_begun = True
        return piece

    def _encoded(self, outputs: Sequence[RequestOutput]) -> bytes:
        if failure := first_error(outputs):
            raise RequestError(f"the request failed: {failure}")
        self._is_over = all(output.finished for output in outputs)
        if self._is_over:
            self._job.close()
            if self._outputs is not None:
                self._outputs[self._heading.id] = list(outputs)
        if self._stream is None:
            return json.dumps(self._request.respond(self._heading, outputs)).encode()
        events = b"".join(map(_server_sent, self._stream.events(outputs)))
        return events + self._stream.last_bytes if self._is_over else events


def _server_sent(event: Body) -> bytes:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()
