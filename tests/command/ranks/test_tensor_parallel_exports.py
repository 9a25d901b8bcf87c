"""--tensor-parallel on real exporters' graphs, against PyTorch's outputs."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.command.model import collectives
from tests.command.sharding import GATHER, REDUCE, assert_matches, replicated

EXPORTS = Path(__file__).parents[1] / "exports"
LAYERS = 2
# The bytes of the matmuls' weights, and the most gathers: of the logits, and of each layer's keys and values.
MODELS = {"bert": (262144, 0), "bert_sdpa": (262144, 0), "gpt2": (458752, 5), "llama": (360448, 5)}
# One rank reads a tied embedding from the head. Several each need it whole, beside their part of the head.
TIED_BYTES = {"gpt2": 65536}


def runs(name, folder):
    """Saves each run's inputs in turn as inputs.npz, and gives its outputs by name."""
    saved = np.load(EXPORTS / f"{name}.npz")
    for run in sorted({key.split("/")[0] for key in saved}):
        inputs, outputs = (
            {key.split("/")[2]: saved[key] for key in saved if key.startswith(f"{run}/{side}/")}
            for side in ("in", "out")
        )
        np.savez(folder / "inputs.npz", **inputs)
        yield outputs


def load(folder, names):
    return [np.load(folder / f"{name}.npy") for name in names]


@pytest.mark.parametrize("flags", ["2", "3", "4", "8", "3 --no-fuse"])
@pytest.mark.parametrize("name", MODELS)
def test_matches_pytorch(tilefuse, tmp_path, name, flags):
    tilefuse("compile", EXPORTS / f"{name}.onnx", "-o", "model.plan", "--tensor-parallel", *flags.split())
    for expected in runs(name, tmp_path):
        tilefuse("run", "model.plan", "-i", "inputs.npz", "-o", "out")
        assert_matches(load(tmp_path / "out", expected), list(expected.values()))


@pytest.mark.parametrize(("ranks", "most"), [(2, 0.5), (3, 0.5), (4, 0.32)])
@pytest.mark.parametrize("name", MODELS)
def test_two_reductions_a_layer_and_a_share_of_the_matrices(tilefuse, name, ranks, most):
    model, (matrix_bytes, gathers) = EXPORTS / f"{name}.onnx", MODELS[name]
    section = replicated(tilefuse("compile", model, "-o", "model.plan", "--tensor-parallel", ranks).stdout)
    assert "Gather" in section
    whole, sharded = (json.loads(tilefuse("inspect", one, "--json").stdout) for one in (model, "model.plan"))
    assert (sharded["inputs"], sharded["outputs"]) == (whole["inputs"], whole["outputs"])
    steps = collectives(sharded)
    assert [step for step in steps if step != GATHER] == [REDUCE] * 2 * LAYERS
    assert steps.count(GATHER) <= gathers
    assert [step["op"] for step in sharded["steps"]].count("Attention") == LAYERS
    untied_bytes = whole["weight_bytes"] + TIED_BYTES.get(name, 0)
    assert max(sharded["rank_weight_bytes"]) <= untied_bytes - (1 - most) * matrix_bytes


@pytest.mark.parametrize("format", ["int4", "fp8"])
@pytest.mark.parametrize("name", ["bert", "gpt2", "llama"])
def test_quantized_it_matches_the_unsharded_plan(tilefuse, tmp_path, name, format):
    # A block spans two heads, or all of them.
    names = next(runs(name, tmp_path))
    for ranks in 1, 2, 3:
        flags = ["--quantize", format, "--tensor-parallel", ranks]
        tilefuse("run", EXPORTS / f"{name}.onnx", "-i", "inputs.npz", "-o", ranks, *flags)
        assert_matches(load(tmp_path / str(ranks), names), load(tmp_path / "1", names))


@pytest.mark.parametrize(("name", "ranks"), [("gpt2", 3), ("llama", 2)])
def test_every_process_gets_every_output(tilefuse, mpirun, tmp_path, name, ranks):
    tilefuse("compile", EXPORTS / f"{name}.onnx", "-o", "model.plan", "--tensor-parallel", ranks)
    *_, expected = runs(name, tmp_path)
    mpirun(ranks, "run", "model.plan", "-i", "inputs.npz", "-o", "{rank}")
    for rank in range(ranks):
        assert_matches(load(tmp_path / str(rank), expected), list(expected.values()))


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_graph_from_onnxruntime_genai_matches_onnxruntime(tilefuse, tmp_path, ranks):
    # The saved outputs come from float activations, although the file asks for int8.
    flags = ["--activations", "float", "--tensor-parallel", ranks]
    tilefuse("compile", EXPORTS / "llama_genai_int4.onnx", "-o", "model.plan", *flags)
    for expected in runs("llama_genai_int4", tmp_path):
        tilefuse("run", "model.plan", "-i", "inputs.npz", "-o", "out")
        assert_matches(load(tmp_path / "out", expected), list(expected.values()))


def test_no_rank_of_a_paged_plan_computes_two_groups_of_heads_for_a_part_of_each(tilefuse):
    tilefuse("compile", EXPORTS / "llama.onnx", "-o", "model.plan", "--paged-kv", "--tensor-parallel", 3)
    for rank in range(3):
        steps = json.loads(tilefuse("inspect", "model.plan", "--json", "--rank", rank).stdout)["steps"]
        groups = [step["outputs"][0]["shape"][1] for step in steps if step["op"] == "PagedAttention"]
        assert groups == [1] * LAYERS
