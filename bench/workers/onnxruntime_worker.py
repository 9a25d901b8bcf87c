"""Times ONNX Runtime, with all its optimizations on, in a process of its own."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from bench.workers.timing import Array, Loaded, main


def load(
    model: str, inputs: dict[str, Array], threads: int, configure: Callable[[Any], None] | None = None
) -> Loaded:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    if configure:
        configure(options)
    start = time.perf_counter()
    session = onnxruntime.InferenceSession(model, options, enable_fallback=False)
    load_seconds = time.perf_counter() - start

    # Bound buffers spare each call the conversion of its arguments and the allocation of its result.
    binding = session.io_binding()
    for name, value in inputs.items():
        binding.bind_cpu_input(name, value)
    outputs = session.run(None, inputs)
    for info, value in zip(session.get_outputs(), outputs):
        binding.bind_ortvalue_output(info.name, onnxruntime.OrtValue.ortvalue_from_numpy(value))
    return Loaded(lambda: session.run_with_iobinding(binding), outputs, load_seconds)


if __name__ == "__main__":
    main(load)
