"""Generates with llama.cpp, through bare calls of its C interface, in a process of its own."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Iterator

import llama_cpp
import numpy as np

from bench.workers.generation import Generation, main, make_parser, timed


class Decoder:
    """Repacked weights and a float16 cache are llama.cpp's defaults."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        # Its warnings arrive as errors, and it warns of a model that has no tokenizer.
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(
            arguments.model.encode(), llama_cpp.llama_model_default_params()
        )
        if not model:
            raise RuntimeError(f"llama.cpp cannot load {arguments.model}")
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

        positions = len(arguments.prompt) + arguments.max_new_tokens
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = positions
        options.n_threads = options.n_threads_batch = arguments.threads
        options.flash_attn_type = (
            llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
            if arguments.flash_attention
            else llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        self.context = llama_cpp.llama_init_from_model(model, options)
        if not self.context:
            raise RuntimeError(f"llama.cpp cannot make a context of {positions} positions")

    def next_token(self, tokens: list[int]) -> int:
        # Such a batch follows what the cache holds, and asks for its last token's logits alone.
        ids = (llama_cpp.llama_token * len(tokens))(*tokens)
        if status := llama_cpp.llama_decode(self.context, llama_cpp.llama_batch_get_one(ids, len(tokens))):
            raise RuntimeError(f"llama_decode gave {status}")
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self.context, -1), (self.vocabulary,))
        return int(logits.argmax())

    def generate(self, prompt: list[int], new_tokens: int) -> Generation:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)

        def stream(tokens: list[int]) -> Iterator[int]:
            for _ in range(new_tokens):
                tokens = [self.next_token(tokens)]
                yield tokens[0]

        return timed(stream(prompt))


if __name__ == "__main__":
    parser = make_parser()
    parser.add_argument("--flash-attention", action="store_true")
    main(parser, Decoder)
