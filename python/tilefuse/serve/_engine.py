"""The one thread that drives the generator, and how the event loop talks to it."""

from __future__ import annotations

import asyncio
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tilefuse._error import Error
from tilefuse._generator import Generator, Progress
from tilefuse.serve._metrics import Metrics
from tilefuse.serve._ranks import HEARTBEAT_SECONDS, Leader
from tilefuse.text._grammars import Guide
from tilefuse.text._replies import Reply, ReplyReader
from tilefuse.text._requests import TextRequest

# Waking the event loop takes a core from the model's threads, so pieces that come faster go out together.
# Each stream costs it as much, so more of them wait longer.
_FLUSH_SECONDS_FOR_EACH, _SHORTEST_FLUSH, _LONGEST_FLUSH = 0.005, 0.02, 0.1

# The index of a choice, and a piece of it.
Piece = tuple[int, Reply]


class Job:
    """The sequences of one HTTP request. Making it takes time, and may be done on any thread."""

    def __init__(self, requests: Sequence[TextRequest], samples: int, is_streamed: bool) -> None:
        self.requests, self.samples, self.is_streamed = requests, samples, is_streamed
        self.choices = [
            _Choice(self, place * samples + sample, request.reader(sample), request.guide and request.guide())
            for place, request in enumerate(requests)
            for sample in range(samples)
        ]
        self.start: float | None = time.perf_counter()
        """None once a token has come."""
        self.outbox: list[Piece] = []
        self.inbox: asyncio.Queue[list[Piece] | Exception] = asyncio.Queue()

    async def accepted(self) -> None:
        """Raises what the generator has against the request, while a status can still say so."""
        await self._receive()

    async def pieces(self) -> AsyncIterator[list[Piece]]:
        remaining = len(self.requests) * self.samples
        while remaining:
            pieces = await self._receive()
            remaining -= sum(piece.finish is not None for _, piece in pieces)
            yield pieces
            await asyncio.sleep(
                0
            )  # With more in the inbox, the loop would not learn that the client has left.

    async def _receive(self) -> list[Piece]:
        message = await self.inbox.get()
        if isinstance(message, Exception):
            raise message
        return message


@dataclass
class _Choice:
    job: Job
    index: int
    reader: ReplyReader
    guide: Guide | None
    sequence: int | None = None


class Engine:
    def __init__(self, generator: Generator | Leader, metrics: Metrics) -> None:
        self._generator, self._metrics = generator, metrics
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._running: dict[int, _Choice] = {}
        self._unflushed: set[Job] = set()
        self._flush_time = 0.0
        self._statistics = generator.statistics()
        metrics.watch_generator(lambda: self._statistics)
        self.failure: Exception | None = None
        """Of a step, after which nothing more can be generated."""

    def start(self, on_failure: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._run, args=[on_failure], name="engine")
        self._thread.start()

    def stop(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def submit(self, job: Job) -> None:
        self._commands.put(partial(self._add, job))

    def release(self, job: Job) -> None:
        """Cancels what has not ended."""
        self._commands.put(partial(self._cancel, job))

    def _run(self, on_failure: Callable[[], None]) -> None:
        while True:
            try:
                if not self._take_commands():
                    return
                if self.failure is None:
                    self._step()
            except BaseException as error:  # A panic in a library of Rust's is no Exception.
                self.failure = error if isinstance(error, Exception) else Error("internal", repr(error))
                for job in {choice.job for choice in self._running.values()}:
                    self._send(job, self.failure)
                self._running.clear()
                on_failure()

    def _take_commands(self) -> bool:
        """Waits for one while there is nothing to generate. False means stop."""
        must_wait = not self._running
        while must_wait or not self._commands.empty():
            try:
                command = self._commands.get(timeout=HEARTBEAT_SECONDS)
            except queue.Empty:
                break
            if command is None:
                return False
            command()
            must_wait = False
        return True

    def _step(self) -> None:
        """An idle step runs no model, and is the heartbeat for any other ranks."""
        for progress in self._generator.step():
            if choice := self._running.get(progress.sequence):
                try:
                    self._advance(choice, progress)
                except Exception as error:
                    self._fail(choice.job, error)
        self._statistics = self._generator.statistics()
        if self._unflushed and time.perf_counter() >= self._flush_time:
            for job in self._unflushed:
                self._send(job, job.outbox)
                job.outbox = []
            wait = min(max(_FLUSH_SECONDS_FOR_EACH * len(self._unflushed), _SHORTEST_FLUSH), _LONGEST_FLUSH)
            self._unflushed.clear()
            self._flush_time = time.perf_counter() + wait

    def _add(self, job: Job) -> None:
        if self.failure:
            self._send(job, self.failure)
            return
        try:
            for place, request in enumerate(job.requests):
                first = self._generator.add(request.prompt, guided=bool(request.guide), **request.options)
                for sequence, choice in enumerate(job.choices[place * job.samples :][: job.samples], first):
                    choice.sequence, self._running[sequence] = sequence, choice
            for choice in job.choices:
                if choice.guide and choice.sequence is not None:
                    self._generator.allow(choice.sequence, choice.guide(None))
        except Exception as error:
            self._fail(job, error)
        else:
            self._send(job, [])
        self._statistics = self._generator.statistics()

    def _advance(self, choice: _Choice, progress: Progress) -> None:
        job, piece = choice.job, choice.reader.read(progress)
        has_ended = piece is not None and piece.finish is not None
        if job.start is not None:
            self._metrics.first_token.observe(time.perf_counter() - job.start)
            job.start, self._flush_time = None, 0
        if piece is not None:
            job.outbox.append((choice.index, piece))
            if job.is_streamed or has_ended:
                self._unflushed.add(job)
        if has_ended:
            self._flush_time = 0
            del self._running[progress.sequence]
            if progress.finish is None:
                self._generator.cancel(progress.sequence)
        elif choice.guide and progress.tokens:
            self._generator.allow(progress.sequence, choice.guide(progress.tokens[-1]))

    def _cancel(self, job: Job) -> None:
        for choice in job.choices:
            if choice.sequence is not None and choice.sequence in self._running:
                del self._running[choice.sequence]
                self._generator.cancel(choice.sequence)
        job.choices = []  # They refer to the job, which would keep both until a collection.
        self._unflushed.discard(job)

    def _fail(self, job: Job, error: Exception) -> None:
        self._cancel(job)
        self._send(job, error)

    def _send(self, job: Job, message: list[Piece] | Exception) -> None:
        self._loop.call_soon_threadsafe(job.inbox.put_nowait, message)
