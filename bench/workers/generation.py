"""What the peers' generators share: each takes the flags of `tilefuse generate`, and reports as it does."""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

WARM_UP_TOKENS = 16


class Generation(NamedTuple):
    tokens: list[int]
    prefill_seconds: float  # Until the first token.
    decode_seconds: float  # From the first to the last.


class Decoder(Protocol):
    def generate(self, prompt: list[int], new_tokens: int) -> Generation:
        """Greedily, from an empty cache, and without stopping early."""


def timed(stream: Iterator[int]) -> Generation:
    start = time.perf_counter()
    first = next(stream)
    prefilled = time.perf_counter()
    return Generation([first, *stream], prefilled - start, time.perf_counter() - prefilled)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--prompt", type=lambda text: [int(word) for word in text.split(",")], required=True)
    parser.add_argument("--max-new-tokens", type=int, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--repeat", type=int, default=1)
    parser.add_argument("--warm-up", action="store_true", help="first continue the start of the prompt")
    return parser


def main(parser: argparse.ArgumentParser, load: Callable[[argparse.Namespace], Decoder]) -> None:
    arguments = parser.parse_args()
    start = time.perf_counter()
    decoder = load(arguments)
    if arguments.warm_up:
        decoder.generate(arguments.prompt[:WARM_UP_TOKENS], 2)
    *_, last = (decoder.generate(arguments.prompt, arguments.max_new_tokens) for _ in range(arguments.repeat))
    decoded = len(last.tokens) - 1
    report = {
        "sequences": [{"tokens": last.tokens}],
        "prefill_tokens_per_second": len(arguments.prompt) / last.prefill_seconds,
        "decode_tokens_per_second": decoded and decoded / last.decode_seconds,
        "whole_seconds": time.perf_counter() - start,
    }
    print(json.dumps(report))
