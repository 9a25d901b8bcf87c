"""Times `InferenceSession.run` of the package that the first argument names, with new outputs each time."""

from __future__ import annotations

import importlib
import sys
import time
from functools import partial

from bench.workers.timing import Array, Loaded, main


def load(package: str, model: str, inputs: dict[str, Array], threads: int) -> Loaded:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    start = time.perf_counter()
    session = importlib.import_module(package).InferenceSession(model, options)
    load_seconds = time.perf_counter() - start
    return Loaded(partial(session.run, None, inputs), session.run(None, inputs), load_seconds)


if __name__ == "__main__":
    main(partial(load, sys.argv.pop(1)))
