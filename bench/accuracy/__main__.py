"""Measures what each format costs in accuracy, beside llama.cpp's and ONNX Runtime's quantizers."""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from bench.accuracy import chart, encoders
from bench.accuracy.decoders import Decoder
from bench.report import page
from bench.setting import describe_setting
from tools.environment import CORES, ROOT, ensure_clients

PAGE = ROOT / "docs" / "accuracy.md"
NEAREST = [f"{name} --rounding nearest" for name in ("mxfp4", "int4", "nvfp4")]
TILEFUSE = {
    "135M": [
        *("mxfp4", "int4", "nvfp4"),
        *(f"auto --size {size}MB" for size in (70, 86, 100, 135)),
        *("int8", "mxfp8", "fp8", "hifloat8", *NEAREST),
    ],
    "360M": ["auto --size 200MB", "int4", "int5", "int8"],
}
LLAMA_CPP = {
    "135M": [
        "--pure Q4_0",
        "--pure IQ4_NL",
        "IQ3_M",
        "IQ4_NL",
        "--pure Q5_0",
        "Q4_K_M",
        "Q5_K_M",
        "Q6_K",
        "Q8_0",
    ],
    "360M": ["--pure IQ4_NL", "IQ4_NL", "--pure Q5_0", "Q4_K_M", "Q5_K_M", "Q8_0"],
}
MINILM: dict[str, dict[str, Any]] = {
    "`int4 --rounding nearest`": {"quantize": "int4", "rounding": "nearest"},
    "`int4`, on random tokens": {"quantize": "int4"},
    "`int4`, on text": {"quantize": "int4", "has_text": True},
    "`nvfp4`, on text": {"quantize": "nvfp4", "has_text": True},
    "`auto --size 16MB`, on text": {"quantize": "auto", "size": "16MB", "has_text": True},
    "`int8`": {"quantize": "int8"},
}


def rows_in(folder: Path) -> dict[str, Callable[[], list[str]]]:
    """By name, what gives the other cells."""

    @cache
    def decoder(size: str) -> Decoder:
        return Decoder(f"HuggingFaceTB/SmolLM2-{size}-Instruct", folder / size)

    def predictions(size: str, measure: Callable[..., Any], flags: str) -> list[str]:
        cells: list[str] = measure(decoder(size), flags).cells()
        return cells

    def cache_cost(size: str, kv_type: str) -> list[str]:
        return predictions(size, Decoder.with_cache, kv_type)[:-1]  # Nothing is calibrated.

    def sentences(options: dict[str, Any]) -> list[str]:
        size, *cosines = encoders.minilm(folder, **options)
        return [f"{size / 1e6:.1f} MB", *(f"{each.mean():.4f}, {each.min():.4f}" for each in cosines)]

    resnet = cache(partial(encoders.ResNet, folder))

    def images(method: str | None) -> list[str]:
        size, error, agreement = resnet().in_onnx_runtime(method) if method else resnet().in_tilefuse()
        return [f"{size / 1e6:.1f} MB", f"{error:.3f}", f"{agreement:.0%}"]

    rows: dict[str, Callable[[], list[str]]] = {}
    for size in TILEFUSE:
        for flags in TILEFUSE[size]:
            rows[f"{size}, tilefuse `{flags}`"] = partial(predictions, size, Decoder.in_tilefuse, flags)
        for flags in LLAMA_CPP[size]:
            rows[f"{size}, llama.cpp `{flags}`"] = partial(predictions, size, Decoder.in_llama_cpp, flags)
        for kv_type in "float16", "int8":
            rows[f"A cache of {kv_type}, {size}"] = partial(cache_cost, size, kv_type)
    rows |= {f"MiniLM, {name}": partial(sentences, options) for name, options in MINILM.items()}
    rows["ResNet-50, tilefuse"] = partial(images, None)
    return rows | {
        f"ResNet-50, ONNX Runtime's {name}": partial(images, name) for name in ("MinMax", "Percentile")
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench accuracy", description=__doc__)
    parser.add_argument("only", nargs="*", help="measure only the rows whose names hold one of these")
    parser.add_argument("--write", action="store_true", help=f"put the rows into {PAGE.name} and its chart")
    arguments = parser.parse_args()
    ensure_clients()
    setting = describe_setting(f"{CORES} threads", has_llama=False).partition(", OpenVINO")[0]
    with tempfile.TemporaryDirectory() as folder:
        rows = rows_in(Path(folder))
        names = [name for name in rows if any(part in name for part in arguments.only or [""])]
        if not names:
            sys.exit("No row has such a name. They are:\n  " + "\n  ".join(rows))
        for name in names:
            cells = [name, *rows[name]()]
            page.print_row(cells)
            if arguments.write:
                PAGE.write_text(page.with_figures(PAGE.read_text(), setting, {name: cells}))
                PAGE.with_suffix(".svg").write_text(chart.draw(PAGE.read_text()))


if __name__ == "__main__":
    main()
