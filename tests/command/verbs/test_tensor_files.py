"""Inputs and outputs, as NumPy and ONNX write and read them."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

VALUES = np.arange(24, dtype=np.float32).reshape(2, 3, 4) - 5
NEGATE = "(float[n, 3, 4] x) => (y) { y = Neg(x) }"


def renaming(**names):
    def edit(model):
        for value in [*model.graph.input, *model.graph.output]:
            value.name = names.get(value.name, value.name)
        for node in model.graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]

    return edit


@pytest.mark.parametrize(
    "write",
    [
        lambda file: np.save(file, VALUES),
        lambda file: np.save(file, np.asfortranarray(VALUES)),
        lambda file: np.save(file, np.asfortranarray(VALUES.astype(">f8"))),
        lambda file: np.lib.format.write_array(file, VALUES, version=(3, 0)),
        lambda file: np.savez(file, x=VALUES),
        lambda file: np.savez_compressed(file, x=VALUES),
        lambda file: file.write(numpy_helper.from_array(VALUES).SerializeToString()),
        lambda file: file.write(
            onnx.helper.make_tensor("x", 1, VALUES.shape, VALUES.ravel()).SerializeToString()
        ),
    ],
)
def test_every_form_of_input_gives_the_same(tilefuse, save_model, tmp_path, write):
    with (tmp_path / "input").open("wb") as file:
        write(file)
    tilefuse("run", save_model(NEGATE), "-i", "input", "-o", "new/folder")
    np.testing.assert_array_equal(np.load(tmp_path / "new/folder/y.npy"), -VALUES, strict=True)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "uint64", "float16", "float64"])
@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_types_and_shapes_come_back_whole(tilefuse, save_model, tmp_path, dtype, shape):
    value = np.arange(int(np.prod(shape))).reshape(shape).astype(dtype)
    np.save(tmp_path / "x.npy", value)
    declared = dtype.replace("float64", "double") + (str(list(shape)) if shape else "")
    model = save_model(f"({declared} x) => (y) {{ y = Identity(x) }}")
    tilefuse("run", model, "-i", "x=x.npy", "-o", ".")
    tilefuse("run", model, "-i", "x=x.npy", "-o", ".", "--format", "pb")
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), value, strict=True)
    np.testing.assert_array_equal(
        numpy_helper.to_array(onnx.load_tensor(tmp_path / "output_0.pb")), value, strict=True
    )


def test_bfloat16_comes_from_float64_and_goes_to_pb(tilefuse, save_model, tmp_path):
    np.save(tmp_path / "x.npy", np.array([1.001, 259.0]))
    tilefuse("run", save_model("(bfloat16[2] x) => (y) { y = Neg(x) }"), "-i", "x.npy", "-o", ".")
    actual = numpy_helper.to_array(onnx.load_tensor(tmp_path / "y.pb"))
    np.testing.assert_array_equal(actual, np.array([-1, -260], ml_dtypes.bfloat16), strict=True)


def test_integers_are_converted_only_if_they_fit(tilefuse, save_model, tmp_path):
    model = save_model("(uint32[1] x) => (y) { y = Identity(x) }")
    np.save(tmp_path / "x.npy", np.array([2**32 - 1]))
    tilefuse("run", model, "-i", "x.npy", "-o", ".")
    assert np.load(tmp_path / "y.npy").tolist() == [2**32 - 1]
    for value in (2**32, -1):
        np.save(tmp_path / "x.npy", np.array([value]))
        assert f"'x' holds {value}" in tilefuse("run", model, "-i", "x.npy", status=1).stderr
    np.save(tmp_path / "x.npy", np.array([1.0]))
    assert "float64" in tilefuse("run", model, "-i", "x.npy", status=1).stderr


@pytest.mark.parametrize("name", ["input:0", "a=b", "données 输入", "0"])
def test_any_name_can_be_given(tilefuse, save_model, tmp_path, name):
    np.save(tmp_path / "k=v.npy", VALUES)
    tilefuse("run", save_model(NEGATE, renaming(x=name)), "-i", f"{name}=k=v.npy", "-o", ".")
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), -VALUES)


def test_output_names_stay_in_the_folder_and_apart(tilefuse, save_model, tmp_path):
    graph = "(float[n, 3, 4] x) => (a, b, c) { a = Neg(x) b = Abs(x) c = Relu(x) }"
    np.save(tmp_path / "x.npy", VALUES)
    tilefuse(
        "run", save_model(graph, renaming(a="../up", b="..:up", c="é" * 200)), "-i", "x.npy", "-o", "out"
    )
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "_._up.npy",
        "_._up_2.npy",
        "é" * 100 + ".npy",
    }
    np.testing.assert_array_equal(np.load(tmp_path / "out/_._up_2.npy"), np.abs(VALUES))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], ["missing", "'x'", "float32[n, 3, 4]"]),
        (["-i", "z=x.npy"], ["'z'", "'x'"]),
        (["-i", "x=none.npy"], ["none.npy", "No such file"]),
        (["-i", "x=x.npy", "-i", "x=x.npy"], ["twice"]),
        (["-i", "x=short.npy"], ["short.npy", "96 bytes"]),
        (["-i", "x=text.npy"], ["text.npy", "not plain numbers"]),
        (["-i", "x=model.onnx"], ["model.onnx"]),
        (["-i", "extra.npz"], ["extra.npz", "'z'"]),
        (["-i", "x=extra.npz"], ["without NAME="]),
        (["-i", "short.npz"], ["short.npz", "cut short"]),
    ],
)
def test_bad_inputs_are_named(tilefuse, save_model, tmp_path, flags, words):
    np.save(tmp_path / "x.npy", VALUES)
    np.save(tmp_path / "text.npy", np.array(["a"]))
    np.savez(tmp_path / "extra.npz", x=VALUES, z=VALUES)
    (tmp_path / "short.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-1])
    (tmp_path / "short.npz").write_bytes((tmp_path / "extra.npz").read_bytes()[:-30])
    message = tilefuse("run", save_model(NEGATE), *flags, status=1).stderr
    assert [word for word in words if word not in message] == [], message


def test_a_float_that_overflows_the_models_type_is_refused(build, tilefuse, tmp_path):
    build("y = Neg(x)", {"x": np.ones(2, np.float16)})
    np.save(tmp_path / "x.npy", np.float64([np.inf, 70000.5]))
    assert "70000.5, which does not fit" in tilefuse("run", "model.onnx", "-i", "x.npy", status=1).stderr
