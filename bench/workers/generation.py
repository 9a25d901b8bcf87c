"""What the peers' generators share: each takes the flags of `tilefuse generate`, and reports as it does."""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Callable
from typing import Protocol

from bench.workers.timing import Array


class Decoder(Protocol):
    def forward(self, tokens: list[int], position: int) -> Array:
        """Gives the last token's logits. Takes a prompt at position 0, and then one token at a time."""


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--prompt", type=lambda text: [int(word) for word in text.split(",")], required=True)
    parser.add_argument("--max-new-tokens", type=int, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--repeat", type=int, default=1)
    return parser


def generate(decoder: Decoder, prompt: list[int], new_tokens: int) -> dict[str, object]:
    start = time.perf_counter()
    tokens = [int(decoder.forward(prompt, 0).argmax())]
    prefilled = time.perf_counter()
    for position in range(len(prompt), len(prompt) + new_tokens - 1):
        tokens.append(int(decoder.forward(tokens[-1:], position).argmax()))
    end = time.perf_counter()
    return {
        "sequences": [{"tokens": tokens}],
        "prefill_tokens_per_second": len(prompt) / (prefilled - start),
        "decode_tokens_per_second": (new_tokens - 1) / (end - prefilled),
    }


def main(parser: argparse.ArgumentParser, load: Callable[[argparse.Namespace, int], Decoder]) -> None:
    """`load` takes the arguments, and the number of positions that its cache must hold."""
    arguments = parser.parse_args()
    start = time.perf_counter()
    decoder = load(arguments, len(arguments.prompt) + arguments.max_new_tokens)
    reports = [generate(decoder, arguments.prompt, arguments.max_new_tokens) for _ in range(arguments.repeat)]
    print(json.dumps({**reports[-1], "whole_seconds": time.perf_counter() - start}))
