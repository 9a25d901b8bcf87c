"""What each verb prints, and how it fails."""

import json
import os
import pty
import re
import resource
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

LAYER = """(float[rows, 2] x) => (y) <float[2, 2] w = {1, 2, 3, 4}, float[2] b = {1, -20}> {
    [mm] p = MatMul(x, w)  [bias] q = Add(p, b)  [act] y = LeakyRelu<alpha = 0.5>(q) }"""
ENCODER = Path(__file__).parents[3] / "models" / "encoder_layer.onnxtxt"


@pytest.fixture
def plan(tilefuse, save_model):
    tilefuse("compile", save_model(LAYER), "-o", "model.plan")
    return "model.plan"


def test_version_names_the_format_and_the_instruction_set(tilefuse):
    assert re.search(r"plan format: 1\ninstruction set: \w+", tilefuse("--version").stdout)
    wrong = tilefuse("--version", status=1, env={**os.environ, "TILEFUSE_ISA": "mmx"})
    assert "'mmx'" in wrong.stderr


@pytest.mark.parametrize(
    "flags",
    [
        ["--wobble"],
        ["--tile", "64x64"],
        ["--tile", "1x-1x1"],
        ["--dim", "rows"],
        ["--dim", "rows=-1"],
        ["--split-k", "x"],
    ],
)
def test_a_malformed_flag_gives_status_2(tilefuse, save_model, flags):
    assert flags[0] in tilefuse("compile", save_model(LAYER), "-o", "p", *flags, status=2).stderr


def test_explain_tells_fusions_and_near_misses(tilefuse, save_model):
    assert (
        "Fused:\n  MatMul epilogue: 'mm', 'bias', 'act'"
        in tilefuse("compile", save_model(LAYER), "-o", "p", "--explain").stdout
    )
    text = tilefuse(
        "compile", save_model(LAYER.replace("(y)", "(y, p)")), "-o", "p", "--explain", "--print-ir"
    ).stdout
    assert "because the result of node 'mm' is an output of the model" in text
    assert "Map(program=leaky_relu(add($0, $1), 0.5))" in text


def test_compile_shows_progress_only_on_a_terminal(tilefuse, command, tmp_path):
    assert tilefuse("compile", ENCODER, "-o", "p").stderr == ""
    ours, theirs = pty.openpty()
    subprocess.run([command, "compile", ENCODER, "-o", tmp_path / "p"], stderr=theirs, check=True)
    assert b"packing weights: 100%" in os.read(ours, 1 << 16)


def test_a_failed_compile_leaves_files_as_they_were(tilefuse, plan, tmp_path):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    (tmp_path / "weights.bin").write_bytes(b"weights")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert plan in tilefuse("compile", ENCODER, "-o", plan, status=1, preexec_fn=small_disk).stderr
    assert "overwrite" in tilefuse("compile", "model.onnx", "-o", "./model.onnx", status=1).stderr
    assert "overwrite" in tilefuse("compile", "model.onnx", "-o", "weights.bin", status=1).stderr
    assert "plan already" in tilefuse("compile", plan, "-o", "model.onnx", status=1).stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_run_summarizes_without_a_folder(tilefuse, plan, tmp_path):
    np.save(tmp_path / "x.npy", np.array([[1, 1], [np.nan, 0]], np.float32))
    summary = tilefuse("run", plan, "-i", "x.npy", "--repeat", 2).stdout.splitlines()[1]
    assert " ".join(summary.split()) == "y float32[2, 2] -7 5 -1 2 5 -7 nan nan"
    assert "is a plan" in tilefuse("run", plan, "-i", "x.npy", "--reference", status=1).stderr
    assert "already compiled" in tilefuse("run", plan, "-i", "x.npy", "--no-fuse", status=1).stderr


def test_inspect_gives_steps_sizes_and_tiles(tilefuse, save_model, plan):
    report = json.loads(tilefuse("inspect", plan, "--json", "--verify").stdout)
    assert report["inputs"] == [{"name": "x", "type": "float32", "shape": ["rows", 2]}]
    assert [(step["op"], step["nodes"]) for step in report["steps"]] == [("MatMul", ["mm", "bias", "act"])]
    assert (report["arena_bytes"], report["weight_bytes"], report["rank_weight_bytes"]) == (None, 136, [136])

    unfused = json.loads(tilefuse("inspect", "model.onnx", "--json", "--no-fuse", "--dim", "rows=8").stdout)
    assert (len(unfused["steps"]), unfused["arena_bytes"]) == (3, 128)
    table = tilefuse("inspect", "model.onnx", "--tile", "5x7x1", "--split-k", 2, "--dim", "rows=9").stdout
    assert re.search(r"0  MatMul  float32\[rows, 2\]  5x16x2, K in 2 +72 B +136 B  mm, bias, act", table)
    assert "(plain)" in tilefuse("inspect", save_model("(double[1] x) => (y) { y = Neg(x) }")).stdout


def test_names_stay_text(tilefuse, save_model, tmp_path):
    name = 'a"];\\\x1b[2J\n&lt;?'
    model = save_model(LAYER, lambda model: setattr(model.graph.node[0], "name", name))
    (tmp_path / model).write_bytes((tmp_path / model).read_bytes().replace(b"&lt;?", b"&lt;\xff"))
    assert (
        json.loads(tilefuse("inspect", model, "--json").stdout)["steps"][0]["nodes"][0]
        == name[:-1] + "\ufffd"
    )
    assert "\x1b" not in tilefuse("inspect", model).stdout
    statement = r'  \w+( -> \w+)?( \[(shape=\w+(, )?)?(label="([^"\\]|\\.)*")?\])?;'
    assert re.fullmatch(
        rf"digraph plan {{\n({statement}\n){{6}}}}\n", tilefuse("inspect", model, "--dot").stdout
    )


def test_compare_measures_the_error(tilefuse, save_model, plan):
    result = tilefuse("compare", "model.onnx", plan, "--dim", "rows=7", "--tolerance", 1e-6)
    assert "Made up input 'x': float32[7, 2]" in result.stderr
    other = save_model(LAYER.replace("-20", "-21"))
    assert "5.00e-01" in tilefuse("compare", other, plan, "--tolerance", 1e-6, status=1).stdout


def test_check_tells_right_from_wrong(tilefuse, save_model, tmp_path):
    def save(name, value):
        onnx.save_tensor(
            numpy_helper.from_array(np.array(value, np.float32)), tmp_path / "test_data_set_0" / name
        )

    save_model(LAYER)
    assert "no test_data_set" in tilefuse("check", ".", status=1).stdout
    (tmp_path / "test_data_set_0").mkdir()
    save("input_0.pb", [[1, 1]])
    save("output_0.pb", [[5, -7]])
    assert tilefuse("check", ".").stdout == "PASS .\n1 passed, 0 failed\n"
    for wrong in (-7.1, np.nan, np.inf):
        save("output_0.pb", [[5, wrong]])
        assert "output 'y': element 1 is -7" in tilefuse("check", ".", status=1).stdout
    save("output_0.pb", [[5, -7.1]])
    tilefuse("check", ".", "--atol", 0.2)


def test_bench_reports_each_step(tilefuse):
    report = json.loads(
        tilefuse("bench", ENCODER, "--seconds", 0, "--profile", "--json", "--dim", "length=3").stdout
    )
    assert report["runs"] == 3
    assert report["p10_seconds"] <= report["median_seconds"] <= report["p90_seconds"]
    assert [step["op"] for step in report["steps"]].count("MatMul") == 4
    assert re.search(r"Attention .*%", tilefuse("bench", ENCODER, "--seconds", 0, "--profile").stdout)
    assert "'length'" in tilefuse("bench", ENCODER, "--dim", "lenght=3", status=1).stderr


def test_bench_counts_each_steps_work_against_the_machines_limits(tilefuse, save_model):
    model = save_model(
        """(float[n, 4, 9] x, float[6, 2, 3] w, float[7, 5] v) => (y, z) {
            c = Conv<group = 2>(x, w)  y = MatMul(c, v)  z = Neg(c) }"""
    )
    report = json.loads(
        tilefuse("bench", model, "--seconds", 0, "--profile", "--json", "--dim", "n=2").stdout
    )
    steps, limits = {step["op"]: step for step in report["steps"]}, report["limits"]
    counts = {op: step["multiply_adds"] for op, step in steps.items() if step["multiply_adds"] is not None}
    assert counts == {"Conv": 2 * 6 * 7 * 2 * 3, "MatMul": 2 * 6 * 7 * 5}
    negation = steps["Elementwise"]
    assert negation["limited_by"] == "memory"
    moved = negation["share_of_limit"] * negation["median_seconds"] * limits["cache_bytes"]
    assert moved == pytest.approx(2 * 4 * 2 * 6 * 7)


def test_passes_are_timed_and_the_graph_is_printed_after_any(tilefuse, save_model):
    model = save_model("(float[n] x) => (y) { s = Sigmoid(x)  y = Mul(x, s) }")

    def printed(*flags, status=0):
        result = tilefuse("compile", model, "-o", "model.plan", *flags, status=status)
        return result.stdout + result.stderr

    assert re.search(r"fuse +fuse_activations +2 +\d", printed("--time-passes"))
    before, after = printed("--print-after", "quantize"), printed("--print-after", "fuse_activations")
    assert "sigmoid" in before and "silu" not in before and before.count("= input") == 1
    assert "silu" in after and "sigmoid" not in after
    assert "'fuse_activations'" in printed("--print-after", "fuse_activation", status=1)


def test_the_case_of_an_extension_does_not_matter(tilefuse, tmp_path):
    (tmp_path / "M.ONNXTXT").write_text(
        '<ir_version: 10, opset_import: ["" : 21]> m (float[1] x) => (y) { y = Neg(x) }'
    )
    assert "Wrote" in tilefuse("compile", "M.ONNXTXT", "-o", "m.plan").stdout


def test_fusions_are_explained_when_compiling_fails(tilefuse, save_model):
    model = save_model("(float[n] x) => (y) { [gate] g = Sigmoid(x)  y = Mul(x, g) }")
    result = tilefuse("compile", model, "-o", "m.plan", "--paged-kv", "--explain", status=1)
    assert "Fused:" in result.stdout and "'gate'" in result.stdout


def test_a_model_is_compiled_for_the_inputs_of_its_run(tilefuse, save_model, tmp_path):
    model = save_model("(float[] x) => (y) { y = Squeeze(x) }")
    np.save(tmp_path / "x.npy", np.float32([[1, 2]]))
    tilefuse("run", model, "-i", "x.npy", "-o", "direct")
    tilefuse("compile", model, "-o", "m.plan", "--shape", "x=rows,?", "--hint", "rows=1")
    tilefuse("run", "m.plan", "-i", "x.npy", "-o", "planned")
    assert [np.load(tmp_path / folder / "y.npy").tolist() for folder in ("direct", "planned")] == [[1, 2]] * 2
