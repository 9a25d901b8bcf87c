"""What the peers' processes share: each times its runtime as `tilefuse bench --json` times tilefuse."""

from __future__ import annotations

import argparse
import json
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

WARM_UP_SHARE = 0.2
FEWEST_CALLS = 3

Array = NDArray[Any]


@dataclass
class Loaded:
    """A model, ready to run again on the same inputs."""

    run: Callable[[], object]
    outputs: list[Array]
    load_seconds: float
    details: dict[str, str] = field(default_factory=dict)  # Added to the report.


def memory_bytes(name: str) -> int:
    kilobytes = re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return int(kilobytes) * 1024


def time_calls(seconds: float, body: Callable[[], object]) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < FEWEST_CALLS or time.perf_counter() < end:
        start = time.perf_counter()
        body()
        times.append(time.perf_counter() - start)
    return times


def main(load: Callable[..., Loaded], *switches: str) -> None:
    """`load` takes the model, its inputs, the number of threads, and whether each switch was given. It
    imports its runtime itself."""
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("-i", dest="inputs", required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--seconds", type=float, default=0)
    parser.add_argument("-o", dest="folder", type=Path, help="write the first output here, and time nothing")
    names = [parser.add_argument(switch, action="store_true").dest for switch in switches]
    arguments = parser.parse_args()
    inputs = dict(np.load(arguments.inputs))

    # Python and NumPy are not the runtime's fault, so their memory does not count.
    python_bytes = memory_bytes("VmRSS")
    loaded = load(arguments.model, inputs, arguments.threads, *(getattr(arguments, name) for name in names))
    if arguments.folder:
        np.save(arguments.folder / "output.npy", loaded.outputs[0])
        return
    time_calls(WARM_UP_SHARE * arguments.seconds, loaded.run)
    report = {
        "median_seconds": statistics.median(time_calls(arguments.seconds, loaded.run)),
        "load_seconds": loaded.load_seconds,
        "peak_memory_bytes": memory_bytes("VmHWM") - python_bytes,
    }
    print(json.dumps({**report, **loaded.details}))
