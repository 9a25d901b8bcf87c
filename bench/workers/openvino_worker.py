"""Times OpenVINO, with float32 arithmetic, in a process of its own."""

from __future__ import annotations

import time
from typing import Any

from bench.workers.timing import Array, Loaded, main


def settings(threads: int, int8_activations: bool) -> dict[str, object]:
    return {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        # Left alone, it computes in bfloat16 where the CPU can, and rounds activations to int8.
        "INFERENCE_PRECISION_HINT": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 32 if int8_activations else 0,
    }


def weight_types(compiled: Any) -> str:
    """What its matmul kernels read: it expands, while loading, the formats that they cannot decode."""
    nodes = compiled.get_runtime_model().get_ops()
    matmuls = [node for node in nodes if node.get_rt_info()["layerType"].astype(str) == "FullyConnected"]
    return ", ".join(sorted({node.get_input_element_type(1).get_type_name() for node in matmuls}))


def load(model: str, inputs: dict[str, Array], threads: int, int8_activations: bool) -> Loaded:
    import openvino

    start = time.perf_counter()
    compiled = openvino.Core().compile_model(model, "CPU", settings(threads, int8_activations))
    request = compiled.create_infer_request()
    load_seconds = time.perf_counter() - start

    # The request keeps its inputs, and sharing spares each call a copy of its result.
    outputs = list(request.infer(inputs).values())
    details = {"weight_types": weight_types(compiled)}
    return Loaded(lambda: request.infer(share_outputs=True), outputs, load_seconds, details)


if __name__ == "__main__":
    main(load, "--int8-activations")
