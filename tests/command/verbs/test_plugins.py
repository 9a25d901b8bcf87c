"""`--plugin`, with the operator of examples/gate_plugin.cc."""

import numpy as np
import pytest


def gate(x, sharpness=1):
    a, b = np.split(x, 2, axis=-1)
    return a / (1 + np.exp(-sharpness * b))


@pytest.fixture
def model(build, random):
    tensors = {
        "x": random.standard_normal((5, 8), np.float32),
        "w": random.standard_normal((8, 6), np.float32),
    }
    built = build("p = MatMul(x, w) y = example.Gate<sharpness = 2.0>(p)", tensors, shapes={"x": ["n", 8]})
    built.expected = gate(tensors["x"] @ tensors["w"], 2)
    return built


@pytest.mark.parametrize("flags", [[], ["--reference"], ["--tensor-parallel", 2], ["--threads", 3]])
def test_it_runs(model, gate_plugin, flags):
    np.testing.assert_allclose(model.run("--plugin", gate_plugin, *flags), model.expected, atol=1e-5)


def test_a_plan_says_which_plugin_it_lacks(model, tilefuse, gate_plugin):
    assert "example.Gate: unknown or unsupported operator" in model.refusal()
    model.compile("--plugin", gate_plugin)
    complaint = tilefuse("inspect", "model.plan", status=1).stderr
    assert "it needs the operator 'example.Gate'; load the plugin 'libgate_plugin.so' first" in complaint
    twice = ["--plugin", gate_plugin] * 2
    np.testing.assert_allclose(model.run(*twice, file="model.plan"), model.expected, atol=1e-5)


def test_a_bare_name_is_a_file_in_this_folder(model, gate_plugin, tmp_path):
    (tmp_path / "mine.so").symlink_to(gate_plugin)
    np.testing.assert_allclose(model.run("--plugin", "mine.so"), model.expected, atol=1e-5)
    assert "cannot load the plugin 'libm.so.6'" in model.refusal("--plugin", "libm.so.6")


def test_a_demand_on_sizes_is_checked_in_each_run(build, gate_plugin):
    model = build("y = example.Gate(x)", {"x": np.ones(3, np.float32)}, shapes={"x": ["n"]})
    assert "its rows have no halves" in model.refusal("--plugin", gate_plugin)


def test_other_files_are_refused(model, gate_plugin, tmp_path):
    assert "cannot load the plugin 'model.onnx'" in model.refusal("--plugin", "model.onnx")
    assert "it is no plugin" in model.refusal("--plugin", gate_plugin.with_name("libtilefuse_runtime.so"))
    (tmp_path / "copy.so").write_bytes(gate_plugin.read_bytes())
    assert "registered already" in model.refusal("--plugin", gate_plugin, "--plugin", "copy.so")


def test_a_plugin_of_another_release_is_refused(model, tilefuse, gate_plugin, tmp_path):
    release = tilefuse("--version").stdout.split()[1]
    ours, other = f"TILEFUSE_{release}", f"TILEFUSE_9{release[1:]}"
    (tmp_path / "other.so").write_bytes(gate_plugin.read_bytes().replace(ours.encode(), other.encode()))
    assert f"{other}' not found" in model.refusal("--plugin", "other.so")
