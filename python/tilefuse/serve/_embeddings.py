"""/v1/embeddings. Inputs that arrive while the model runs make up its next batches, whoever sent them."""

from __future__ import annotations

import asyncio
import base64
from collections import deque
from collections.abc import Iterator, Sequence

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tilefuse.serve._bodies import EmbeddingBody, each_input
from tilefuse.serve._encoder import Encoder
from tilefuse.serve._metrics import Metrics
from tilefuse.serve._pooling import Vectors

_ROUND_INPUTS = 64
# With padding. Larger batches fall out of the processor's cache.
_BATCH_TOKENS = 1024

_Input = tuple[list[int], "asyncio.Future[Vectors]"]


class Embeddings:
    def __init__(self, name: str, encoder: Encoder, metrics: Metrics) -> None:
        self._name, self._encoder, self._metrics = name, encoder, metrics
        self._waiting: deque[deque[_Input]] = deque()
        """For each request, its inputs that have not run."""
        self._worker: asyncio.Task[None] | None = None

    def routes(self) -> list[Route]:
        return [Route("/v1/embeddings", self._embed, methods=["POST"])]

    async def _embed(self, request: Request) -> Response:
        body, inputs = await asyncio.to_thread(self._prepare, await request.body())
        futures = [asyncio.get_running_loop().create_future() for _ in inputs]
        self._waiting.append(deque(sorted(zip(inputs, futures), key=lambda one: len(one[0]))))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        vectors = await asyncio.gather(*futures)  # If the client leaves, this cancels them all.
        return await asyncio.to_thread(self._response, body, vectors, sum(map(len, inputs)))

    def _prepare(self, data: bytes) -> tuple[EmbeddingBody, list[list[int]]]:
        body = EmbeddingBody.model_validate_json(data)
        body.check_model(self._name)
        return body, [self._encoder.encode(one) for one in each_input(body.input)]

    async def _work(self) -> None:
        while self._waiting:
            for batch in self._batches(self._take_round()):
                await self._run(batch)

    async def _run(self, batch: list[_Input]) -> None:
        self._metrics.embedding_batch.observe(len(batch))
        try:
            vectors = await asyncio.to_thread(self._encoder.embed, [tokens for tokens, _ in batch])
        except Exception as error:
            if len(batch) > 1:  # An input that the model cannot run must not fail the others.
                for one in batch:
                    await self._run([one])
            elif not batch[0][1].cancelled():
                batch[0][1].set_exception(error)
            return
        for (_, future), vector in zip(batch, vectors):
            if not future.cancelled():
                future.set_result(vector)

    def _take_round(self) -> list[_Input]:
        """Requests take turns, so that a large one does not hold up the others."""
        taken: list[_Input] = []
        while self._waiting and len(taken) < _ROUND_INPUTS:
            inputs = self._waiting.popleft()
            if not inputs[0][1].cancelled():
                taken.append(inputs.popleft())
                if inputs:
                    self._waiting.append(inputs)
        return taken

    def _batches(self, inputs: list[_Input]) -> Iterator[list[_Input]]:
        """Of similar lengths, which need little padding."""
        inputs.sort(key=lambda one: len(one[0]), reverse=True)
        while inputs:
            size = max(_BATCH_TOKENS // len(inputs[0][0]), 1) if self._encoder.can_batch else 1
            yield inputs[:size]
            del inputs[:size]

    def _response(self, body: EmbeddingBody, vectors: Sequence[Vectors], tokens: int) -> Response:
        def written(vector: Vectors) -> object:
            if body.encoding_format == "base64":
                return base64.b64encode(vector.astype("<f4").tobytes()).decode()
            return vector.tolist()

        finished = (self._encoder.finish(vector, body.dimensions) for vector in vectors)
        data = [
            {"object": "embedding", "index": at, "embedding": written(one)} for at, one in enumerate(finished)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return JSONResponse({"object": "list", "data": data, "model": self._name, "usage": usage})
