"""Generates with ONNX Runtime as onnxruntime-genai does, in a process of its own."""

from __future__ import annotations

import argparse

import numpy as np
import onnxruntime

from bench.workers.generation import main, make_parser
from bench.workers.timing import Array


class Decoder:
    def __init__(self, arguments: argparse.Namespace, positions: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = arguments.threads
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        self.session = onnxruntime.InferenceSession(arguments.model, options, ["CPUExecutionProvider"])
        self.binding = self.session.io_binding()
        self.token, self.mask = np.zeros((1, 1), np.int64), np.zeros((1, positions), np.int64)

        wrap = onnxruntime.OrtValue.ortvalue_from_numpy
        logits, *presents = self.session.get_outputs()
        self.logits = np.empty(logits.shape[-1], np.float32)
        self.binding.bind_ortvalue_output(logits.name, wrap(self.logits[None, None]))
        # When a past and its present are one buffer, GroupQueryAttention appends to it and copies nothing.
        self.caches = [np.zeros((1, one.shape[1], positions, one.shape[3]), np.float32) for one in presents]
        for present, cache in zip(presents, map(wrap, self.caches)):
            self.binding.bind_ortvalue_input(present.name.replace("present", "past_key_values"), cache)
            self.binding.bind_ortvalue_output(present.name, cache)

    def bind(self, ids: Array, mask: Array) -> None:
        self.binding.bind_cpu_input("input_ids", ids)
        self.binding.bind_cpu_input("attention_mask", mask)

    def forward(self, tokens: list[int], position: int) -> Array:
        if position == 0:
            prompt = np.array([tokens], np.int64)
            self.mask[0] = np.arange(self.mask.size) < len(tokens)
            self.bind(prompt, self.mask[:, : len(tokens)])
            self.session.run_with_iobinding(self.binding)
            # From here on no shape changes, so the inputs are bound once and written in place.
            self.bind(self.token, self.mask)
        else:
            self.token[0, 0], self.mask[0, position] = tokens[0], 1
            self.session.run_with_iobinding(self.binding)
        return self.logits


if __name__ == "__main__":
    main(make_parser(), Decoder)
