"""/v1/chat/completions and /v1/completions."""

from __future__ import annotations

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from tilefuse._generator import Generator
from tilefuse.serve._bodies import ChatBody, CompletionBody, SamplingBody, each_input
from tilefuse.serve._choices import ChatWriter, ChoiceWriter, CompletionWriter, Json
from tilefuse.serve._engine import Engine, Job, Piece
from tilefuse.serve._errors import http_error
from tilefuse.serve._translation import Translator
from tilefuse.text._decoding import TokenBytes
from tilefuse.text._replies import Reply, joined
from tilefuse.text._requests import RequestBuilder, TextRequest

# nginx would otherwise hold a stream back until its buffer is full.
_STREAM_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}


class _Completion:
    """One request, and its response."""

    def __init__(
        self, name: str, body: SamplingBody, requests: Sequence[TextRequest], writers: Sequence[ChoiceWriter]
    ) -> None:
        self.job = Job(requests, body.n, body.stream)
        self._writers = writers
        self._streams_usage = body.stream_options is not None and body.stream_options.include_usage
        kind = writers[0]
        self._head = {
            "id": kind.id_prefix + secrets.token_hex(12),
            "object": kind.chunk_object if body.stream else kind.whole_object,
            "created": int(time.time()),
            "model": name,
        }
        self._new_tokens, self._cached_tokens = 0, [0] * len(requests)

    def whole(self, pieces: Sequence[Piece]) -> Response:
        self._count(pieces)
        replies: list[list[Reply]] = [[] for _ in self._writers]
        for index, piece in pieces:
            replies[index].append(piece)
        choices = [one.write(index, joined(replies[index]), False) for index, one in enumerate(self._writers)]
        return JSONResponse({**self._head, "choices": choices, "usage": self._usage()})

    async def events(self) -> AsyncIterator[str]:
        try:
            async for pieces in self.job.pieces():
                is_long = any(piece.prompt_logprobs for _, piece in pieces)
                yield await asyncio.to_thread(self._chunks, pieces) if is_long else self._chunks(pieces)
        except Exception as error:  # The status has been sent.
            yield _event(http_error(error).in_openai_form())
            return
        usage = _event({**self._head, "choices": [], "usage": self._usage()}) if self._streams_usage else ""
        yield usage + "data: [DONE]\n\n"

    def _chunks(self, pieces: Sequence[Piece]) -> str:
        self._count(pieces)
        head = {**self._head, "usage": None} if self._streams_usage else self._head
        choices = (self._writers[index].write(index, piece, True) for index, piece in pieces)
        return "".join(_event({**head, "choices": [choice]}) for choice in choices)

    def _count(self, pieces: Sequence[Piece]) -> None:
        for index, piece in pieces:
            self._new_tokens += len(piece.tokens)
            if piece.sample == 0:  # A prompt counts once, however many samples share it.
                self._cached_tokens[index // self.job.samples] = piece.cached_tokens

    def _usage(self) -> Json:
        prompt_tokens = sum(len(request.tokens) for request in self.job.requests)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._new_tokens,
            "total_tokens": prompt_tokens + self._new_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens)},
        }


def _event(data: Json) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


class Completions:
    def __init__(self, name: str, generator: Generator, builder: RequestBuilder, engine: Engine) -> None:
        self._name, self._engine = name, engine
        self._translator = Translator(generator, builder)
        self._tokenizer = builder.format.tokenizer
        self._token_bytes = TokenBytes(self._tokenizer)

    def routes(self) -> list[Route]:
        def route(path: str, prepare: Callable[[bytes], _Completion]) -> Route:
            async def endpoint(request: Request) -> Response:
                return await self._respond(request, await asyncio.to_thread(prepare, await request.body()))

            return Route(path, endpoint, methods=["POST"])

        return [
            route("/v1/chat/completions", self._prepare_chat),
            route("/v1/completions", self._prepare_text),
        ]

    def _prepare_chat(self, data: bytes) -> _Completion:
        body = ChatBody.model_validate_json(data)
        body.check_model(self._name)
        writers = [ChatWriter(self._token_bytes, body.logprobs) for _ in range(body.n)]
        return _Completion(self._name, body, self._translator.chat(body), writers)

    def _prepare_text(self, data: bytes) -> _Completion:
        body = CompletionBody.model_validate_json(data)
        body.check_model(self._name)
        requests = self._translator.completion(body)
        writer = partial(CompletionWriter, self._token_bytes, body.logprobs is not None, self._tokenizer)
        prompts = zip(each_input(body.prompt), requests)
        writers = [writer(given, one.prompt, body.echo) for given, one in prompts for _ in range(body.n)]
        return _Completion(self._name, body, requests, writers)

    async def _respond(self, request: Request, completion: _Completion) -> Response:
        job = completion.job
        self._engine.submit(job)
        request.state.cleanup.callback(self._engine.release, job)
        await job.accepted()
        if job.is_streamed:
            return StreamingResponse(
                completion.events(), headers=_STREAM_HEADERS, media_type="text/event-stream"
            )
        pieces = [piece async for some in job.pieces() for piece in some]
        return await asyncio.to_thread(completion.whole, pieces)
