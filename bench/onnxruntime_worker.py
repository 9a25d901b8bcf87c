"""Times ONNX Runtime as `tilefuse bench --json` times tilefuse, in a process of its own."""

from __future__ import annotations

import argparse
import json
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

WARM_UP_SHARE = 0.2
FEWEST_CALLS = 3


def memory_bytes(field: str) -> int:
    kilobytes = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return int(kilobytes) * 1024


def time_calls(seconds: float, body: Callable[[], object]) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < FEWEST_CALLS or time.perf_counter() < end:
        start = time.perf_counter()
        body()
        times.append(time.perf_counter() - start)
    return times


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("-i", dest="inputs", required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--seconds", type=float, default=0)
    parser.add_argument("--save", help="write the first output to this .npy file")
    arguments = parser.parse_args()
    inputs = dict(np.load(arguments.inputs))

    # Python and NumPy are not ONNX Runtime's fault, so their memory does not count.
    python_bytes = memory_bytes("VmRSS")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    start = time.perf_counter()
    session = onnxruntime.InferenceSession(arguments.model, options, providers=["CPUExecutionProvider"])
    load_seconds = time.perf_counter() - start

    # Bound buffers spare each call the conversion of its arguments and the allocation of its result.
    binding = session.io_binding()
    for name, value in inputs.items():
        binding.bind_cpu_input(name, value)
    outputs = session.run(None, inputs)
    for info, value in zip(session.get_outputs(), outputs):
        binding.bind_ortvalue_output(info.name, onnxruntime.OrtValue.ortvalue_from_numpy(value))

    time_calls(WARM_UP_SHARE * arguments.seconds, lambda: session.run_with_iobinding(binding))
    times = time_calls(arguments.seconds, lambda: session.run_with_iobinding(binding))
    if arguments.save:
        np.save(arguments.save, outputs[0])
    report = {
        "median_seconds": statistics.median(times),
        "load_seconds": load_seconds,
        "peak_memory_bytes": memory_bytes("VmHWM") - python_bytes,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
