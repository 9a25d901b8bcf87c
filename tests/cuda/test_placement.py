"""Which side each step runs on, and the copies between them."""

import numpy as np
import pytest

CUDA = ("--target", "cuda")


def sides(model, *flags):
    steps = model.inspect(*CUDA, *flags)["steps"]
    return " ".join(step["op"] + ("@cpu" if step["device"] == "cpu" else "") for step in steps)


@pytest.fixture
def tensors(random):
    shapes = {"x": (1, 4, 8), "z": (1, 4, 8), "w": (8, 8), "k": (4, 4, 1)}
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("p = MatMul(x, w) y = LeakyRelu(p)", "Upload MatMul Download"),
        ("y = Conv(x, k)", "Conv@cpu"),
        (
            "p = MatMul(x, w) c = Conv(p, k) y = MatMul(c, w)",
            "Upload MatMul Download Conv@cpu Copy@cpu Upload MatMul Download",  # Channels come last.
        ),
        # A light step stays with what the CPU has computed, and otherwise follows the GPU.
        ("c = Conv(x, k) s = Softmax(c) y = Conv(s, k)", "Conv@cpu Softmax@cpu Conv@cpu"),
        ("p = MatMul(x, w) s = Softmax(p) y = Conv(s, k)", "Upload MatMul Softmax Download Conv@cpu"),
        # A buffer crosses once, however it is viewed.
        ("t = Transpose<perm = [0, 2, 1]>(x) y = MatMul(x, t)", "Upload MatMul Download"),
        ("p = MatMul(x, w) y = Transpose<perm = [0, 2, 1]>(p)", "Upload MatMul Copy Download"),
    ],
)
def test_steps_go_to_the_side_that_suits_them(build, tensors, nodes, expected):
    model = build(nodes, tensors)
    assert sides(model) == expected
    np.testing.assert_allclose(model.run_plan(), model.run("--reference"), rtol=1e-5, atol=1e-5)


def test_a_product_of_codes_stays_in_int32(build):
    """Given the scale that follows it, the GPU would sum it in float32."""
    tensors = {"x": np.ones((4, 8), np.uint8), "w": np.ones((8, 8), np.int8), "s": np.float32(0.5)}
    model = build("p = MatMulInteger(x, w) f = Cast<to = 1>(p) y = Mul(f, s)", tensors)
    assert "scaled integer product" in model.compile("--explain")
    assert "scaled integer product" not in model.compile("--explain", *CUDA)


def test_a_value_that_both_sides_and_the_caller_need_is_downloaded_once(build, tensors):
    model = build("p = MatMul(x, w) c = Conv(p, k) q = MatMul(p, w)", tensors, outputs="p c q")
    assert sides(model) == "Upload MatMul Download Conv@cpu MatMul Download"


def test_a_plan_for_the_cpu_has_no_copies(build, tensors):
    steps = build("y = MatMul(x, w)", tensors).inspect()["steps"]
    assert [(step["op"], step["device"]) for step in steps] == [("MatMul", "cpu")]


def test_the_table_shows_both_sides(build, tensors, tilefuse):
    build("p = MatMul(x, w) y = Conv(p, k)", tensors).compile(*CUDA)
    table = tilefuse("inspect", "model.plan").stdout
    assert all(text in table for text in ["Upload (cuda)", "MatMul (cuda)", "Download (cuda)"])
    assert "Conv  " in table
