"""Generates with OpenVINO, with the cache as its own state, in a process of its own."""

from __future__ import annotations

import argparse

import numpy as np
import openvino
from openvino._offline_transformations import apply_make_stateful_transformation

from bench.workers.generation import main, make_parser
from bench.workers.openvino_worker import settings
from bench.workers.timing import Array


class Decoder:
    def __init__(self, arguments: argparse.Namespace, positions: int) -> None:
        core = openvino.Core()
        model = core.read_model(arguments.model)
        pasts = model.inputs[2:]
        self.empty = np.zeros(
            (1, pasts[0].partial_shape[1].min_length, 0, pasts[0].partial_shape[3].min_length), np.float32
        )
        pairs = {past.any_name: past.any_name.replace("past_key_values", "present") for past in pasts}
        apply_make_stateful_transformation(model, pairs)
        options = {**settings(arguments.threads, int8_activations=True), "KV_CACHE_PRECISION": "f16"}
        self.request = core.compile_model(model, "CPU", options).create_infer_request()
        self.mask = np.ones((1, positions), np.int64)

    def forward(self, tokens: list[int], position: int) -> Array:
        if position == 0:
            for state in self.request.query_state():
                state.state = openvino.Tensor(self.empty)
        inputs = [np.array([tokens], np.int64), self.mask[:, : position + len(tokens)]]
        logits: Array = self.request.infer(inputs, share_inputs=True, share_outputs=True)[0]
        return logits


if __name__ == "__main__":
    main(make_parser(), Decoder)
