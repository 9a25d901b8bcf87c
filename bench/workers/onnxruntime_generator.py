"""Generates with onnxruntime-genai, in a process of its own."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator

import onnxruntime_genai

from bench.workers.generation import Generation, main, make_parser, timed


class Decoder:
    def __init__(self, arguments: argparse.Namespace) -> None:
        onnxruntime_genai.disable_telemetry_events()
        config = onnxruntime_genai.Config(arguments.model)
        session = {"intra_op_num_threads": arguments.threads}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
        self.model = onnxruntime_genai.Model(config)

    def generate(self, prompt: list[int], new_tokens: int) -> Generation:
        options, length = onnxruntime_genai.GeneratorParams(self.model), len(prompt) + new_tokens
        options.set_search_options(do_sample=False, min_length=length, max_length=length)
        generator = onnxruntime_genai.Generator(self.model, options)

        def stream() -> Iterator[int]:
            generator.append_tokens(prompt)
            for _ in range(new_tokens):
                generator.generate_next_token()
                yield int(generator.get_next_tokens()[0])

        return timed(stream())


if __name__ == "__main__":
    main(make_parser(), Decoder)
