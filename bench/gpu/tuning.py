"""Times every kernel and tiling that a matmul could take, on each of many shapes."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from bench.gpu.benchmark import print_header, print_row
from bench.gpu.layers import WEIGHTS, Layer, Sum
from bench.gpu.library import Choice, Library, Plan, Session, trying
from bench.gpu.timing import check, median_seconds, tolerance_for, warmed_up

# Each layer, with its numbers of rows. The oblong ones are Qwen3-4B's and MiniLM's.
SHAPES = [
    (Layer(8192, 8192, "float16", "int4"), [1, 16, 128, 512, 2048]),
    (Layer(8192, 8192, "float16", "mxfp4"), [1, 16]),
    (Layer(9728, 2560, "float16", "int4"), [1, 32, 256]),
    (Layer(2560, 19456, "float16", "int4"), [1, 256]),
    (Layer(4096, 2560, "float32", "int4"), [1, 256]),
    (Layer(4096, 4096, "float16", "int8"), [1, 128]),
    (Layer(4096, 4096, "float16", "fp8 128x128", activation_format="fp8 1x128"), [128, 2048]),
    (Layer(4096, 4096, "float16"), [1, 16, 128]),
    (Layer(384, 1536, "float16"), [128]),
    (Layer(4096, 4096, "float32"), [1, 128]),
    (Layer(1024, 1024, "float32"), [1024]),
]
SMALL_SHAPES = [
    (Layer(64, 16, "float32"), [1]),
    (Layer(128, 128, "float16", "fp8 128x128", activation_format="fp8 1x128"), [4]),
]
COLUMNS = ["Work", "Default", "Its time", "Fastest", "Its time", "Candidates"]


class Tuner:
    """Each timing is a line of the log, with the `work`, the `trial` and the `seconds` of one layer."""

    def __init__(self, library: Library, layer: Layer, length: int) -> None:
        self._layers, self._length = Sum(layer), length
        self._plans = {n: Plan(library, self._layers.model(n), target="cuda") for n in (1, length)}
        self._expected = {n: self._layers.first_row_after(n) for n in self._plans}
        self._last_sessions: dict[str, Session] = {}  # They keep each form of the weights on the GPU.

    def _time(self, rows: int, trial: str, length: int) -> Choice:
        with trying(trial) as choices:
            session = Session(self._plans[length])
            run = session.runner(Sum.input(rows, length), self._layers.room_for_result())
            result = warmed_up(run)
        check(result, self._expected[length], tolerance_for(self._layers.layer.dtype))
        self._last_sessions[choices[0]["kernel"]] = session
        return choices[0] | {"trial": trial, "seconds": median_seconds(run, 0.003)}

    def timings(self, rows: int, most_tilings: int | None) -> Iterator[Choice]:
        """The default comes first. One that has failed has an `error`, and no `seconds`."""
        short, long = (self._time(rows, "", length) for length in self._plans)
        overhead = short["seconds"] - (long["seconds"] - short["seconds"]) / (self._length - 1)
        trials, seen = ["", "dots", "fp8", "library", "split_k,tiling=0"], set()
        for trial in trials:
            try:
                timing = self._time(rows, trial, self._length)
            except RuntimeError as error:
                yield {"trial": trial, "error": str(error)}
                continue
            if trial.endswith("tiling=0"):
                trials += [f"split_k,tiling={i}" for i in range(1, timing.get("tilings", 0))][:most_tilings]
            if describe(timing) not in seen:
                seen.add(describe(timing))
                yield timing | {"seconds": (timing["seconds"] - max(overhead, 0)) / self._length}


def describe(choice: Choice) -> str:
    if "tile" not in choice:
        return str(choice["kernel"])
    tile, warps = ("x".join(map(str, choice[name])) for name in ("tile", "warps"))
    return f"tile {tile}, warps {warps}" + (f", {choice['splits']} splits" if choice["splits"] > 1 else "")


def tune(library: Library, is_small: bool, only: str, table: Path) -> bool:
    """Writes each timing to the table as it comes, and gives whether every candidate was right."""
    print_header(COLUMNS)
    is_right = True
    with table.open("w") as file:
        for layer, all_rows in SMALL_SHAPES if is_small else SHAPES:
            if not (wanted := [rows for rows in all_rows if only in layer.title(rows)]):
                continue
            tuner = Tuner(library, layer, 2 if is_small else 3 * WEIGHTS)
            for rows in wanted:
                title, timings = layer.title(rows), []
                for timing in tuner.timings(rows, 3 if is_small else None):
                    print(json.dumps({"work": title} | timing), file=file, flush=True)
                    if "error" in timing:
                        print_row([title, timing["trial"], f"FAILED: {timing['error']}"])
                        is_right = False
                    else:
                        timings.append(timing)
                shown = timings[0], min(timings, key=lambda timing: timing["seconds"])
                cells = [cell for one in shown for cell in (describe(one), f"{one['seconds'] * 1e6:.1f} µs")]
                print_row([title, *cells, str(len(timings))])
    return is_right
