"""Keeps one model loaded in one runtime, and times it for as many seconds as each line of its input says."""

from __future__ import annotations

import importlib
import json
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bench.workers.openvino_worker import settings
from bench.workers.timing import Array, memory_bytes, time_calls

Run = Callable[[], Sequence[Any]]


def in_session(package: str, model: Path, feed: dict[str, Array], threads: int) -> Run:
    runtime = importlib.import_module(package)
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = runtime.InferenceSession(str(model), options)
    return lambda: session.run(None, feed)


def in_openvino(model: Path, feed: dict[str, Array], threads: int) -> Run:
    """With its shapes fixed, and no copies of inputs or outputs."""
    import openvino

    core = openvino.Core()
    graph = core.read_model(model)
    graph.reshape({name: list(value.shape) for name, value in feed.items()})
    request = core.compile_model(
        graph, "CPU", settings(threads, int8_activations=False)
    ).create_infer_request()
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()


def main(package: str, folder: Path, threads: int, output: Path) -> None:
    feed, model = dict(np.load(folder / "feed.npz")), folder / "model.onnx"
    python_bytes = memory_bytes("VmRSS")
    run = (
        in_openvino(model, feed, threads)
        if package == "openvino"
        else in_session(package, model, feed, threads)
    )
    np.save(output, run()[0])
    print("ready", flush=True)
    for line in sys.stdin:
        run()  # The others have had the caches meanwhile.
        seconds = statistics.median(time_calls(float(line), run))
        print(json.dumps({"seconds": seconds, "bytes": memory_bytes("VmHWM") - python_bytes}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]))
