"""One HTTP request, from the submitting of its choices to its last byte, or to the client's hanging up."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial

import fastapi
from fastapi.responses import Response, StreamingResponse

from keelrl import Completion, ConfigError, DataError, KeelError
from keelrl_agents.choices import Choice
from keelrl_agents.protocol import MAX_CHOICES, AnyRequest, ApiError, GenerateRequest
from keelrl_agents.responses import Json, Writer, usage
from keelrl_agents.session import Session, too_long
from keelrl_train.serving import Overlong

Event = tuple[Writer, Completion | Future[Completion]]
"""A choice's next tokens, or its end."""


class Exchange:
    def __init__(self, session: Session, request: AnyRequest, kind: type[Writer]) -> None:
        self._session, self._request, self._kind = session, request, kind
        self._writers: list[Writer] = []
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        id_ = f"{kind.prefix}-{uuid.uuid4().hex}"
        self._envelope = {"id": id_, "request_id": id_, "created": int(time.time()), "model": session.model.name}
        self._envelope["object"] = kind.objects[bool(request.stream)]

    async def respond(self, http: fastapi.Request) -> Response:
        try:
            with self._as_api_errors():
                await asyncio.to_thread(self._submit)
        except BaseException:
            self._end()
            raise
        # This also returns once the response has been sent, so every way out leads through `_end`.
        self._watching = asyncio.ensure_future(http.receive())
        self._watching.add_done_callback(lambda _: self._end())
        if self._request.stream:
            return StreamingResponse(self._stream(), media_type="text/event-stream")
        ended = [await self._next() for _ in self._writers]
        for writer, completion, _ in ended:
            writer.choice.whole = completion
        self._end()
        choices = {"choices": [writer.whole() for writer in self._writers], "usage": usage(self._writers)}
        return json_response(self._envelope | self._writers[0].header() | choices)

    def _submit(self) -> None:
        session, request = self._session, self._request
        sampling = request.sampling_params if isinstance(request, GenerateRequest) else request
        prompts = [prompt for prompt in session.prompts(request) for _ in range(sampling.n or 1)]
        if len(prompts) > MAX_CHOICES:
            raise ApiError(400, f"A request may ask for {MAX_CHOICES} choices, not {len(prompts)}.", param="n")
        for index, prompt in enumerate(prompts):
            writer = self._kind(request, Choice(session.model, prompt, sampling, index))
            self._writers.append(writer)
            tell = partial(self._tell, writer)
            session.start(writer.choice, tell if request.stream else None).add_done_callback(tell)

    def _tell(self, writer: Writer, news: Completion | Future[Completion]) -> None:
        self._loop.call_soon_threadsafe(self._events.put_nowait, (writer, news))

    async def _next(self) -> tuple[Writer, Completion, bool]:
        """Return the next tokens of some choice, or with True all of them, once it has ended."""
        writer, news = await self._events.get()
        if isinstance(news, Completion):
            return writer, news, False
        if news.cancelled():
            raise ApiError(409, "The request was cancelled: its episode is over, or the server is stopping.")
        with self._as_api_errors():
            return writer, news.result(), True

    async def _stream(self) -> AsyncIterator[str]:
        header, unfinished = self._writers[0].header(), len(self._writers)
        try:
            while unfinished:
                writer, tokens, is_whole = await self._next()
                if is_whole:
                    writer.choice.whole = tokens
                    self._session.end(writer.choice)
                    unfinished -= 1
                choice = writer.last_piece() if is_whole else writer.piece(tokens)
                yield _event(self._envelope | header | {"choices": [choice]})
                header = {}
            if self._request.stream_options and self._request.stream_options.include_usage:
                yield _event(self._envelope | {"choices": [], "usage": usage(self._writers)})
        except ApiError as error:
            yield _event(error.body)
        yield "data: [DONE]\n\n"

    def _end(self) -> None:
        for writer in self._writers:
            self._session.end(writer.choice)

    @contextmanager
    def _as_api_errors(self) -> Iterator[None]:
        """Tell what is wrong with a request from a failure of the sampler, which ends the session."""
        try:
            yield
        except Overlong as error:
            raise too_long(self._session.model, "more") from error
        except KeelError as error:
            if isinstance(error, DataError | ConfigError):
                raise ApiError(400, str(error)) from error
            self._session.fail(error)
            raise ApiError(500, "The model has failed. The server's log says why.") from error


def json_response(body: Json, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


def _event(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"
