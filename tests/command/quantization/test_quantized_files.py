"""Tensor files of 2, 4 and 8 bits, and the quantized examples in models/."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from models.example_inputs import EXAMPLES
from tests.command.codes import FLOAT_CODES, assert_close, assert_same, codes, scales
from tests.command.model import onnx_type

MODELS = Path(__file__).parents[3] / "models"
NARROW_TYPES = ["int2", "uint2", "int4", "uint4", *FLOAT_CODES, "float8_e8m0fnu"]


@pytest.mark.parametrize("dtype", NARROW_TYPES)
def test_odd_counts_come_and_go_in_either_field(build, random, tmp_path, dtype):
    x = scales(random, (3, 5), dtype) if dtype == "float8_e8m0fnu" else codes(random, (3, 5), dtype)
    model = build("y = Transpose(x) wide = Cast<to = 1>(x)", {"x": x}, "x", "y wide")
    as_integers = helper.make_tensor("x", onnx_type(x.dtype), x.shape, x.ravel())
    assert as_integers.int32_data
    for given in x, as_integers:
        y, wide = model.run(x=given)
        assert_same(y, x.T)
        assert_same(wide, x.astype(np.float32))
        assert onnx.load_tensor(tmp_path / "output_0.pb").raw_data == numpy_helper.from_array(x.T).raw_data


def test_a_type_that_numpy_lacks_is_written_as_pb(build, tilefuse, random, tmp_path):
    x = codes(random, (7,), "int4")
    build("y = Identity(x)", {"x": x}, inputs="")
    tilefuse("run", "model.onnx", "-o", "out")
    assert_same(numpy_helper.to_array(onnx.load_tensor(tmp_path / "out" / "y.pb")), x)


def test_too_few_packed_bytes_are_refused(build, random):
    x = codes(random, (7,), "uint4")
    short = numpy_helper.from_array(x)
    short.raw_data = short.raw_data[:-1]
    assert "x.pb" in build("y = Cast<to = 1>(x)", {"x": x}).refusal(x=short)


@pytest.mark.parametrize(("name", "dtype"), [("mxfp4_matmul", "float16"), ("hifloat8_matmul", "float32")])
def test_the_examples_fuse_and_match_numpy(tilefuse, tmp_path, name, dtype):
    model, inputs = MODELS / f"{name}.onnxtxt", EXAMPLES[name]()
    last_step = json.loads(tilefuse("inspect", model, "--json").stdout)["steps"][-1]
    assert {"dequantize_a", "dequantize_b", "matmul"} <= set(last_step["nodes"])
    files = [f"--input={input_name}={file}" for input_name, file in inputs.save(tmp_path).items()]
    for flags in [], ["--no-fuse"]:
        tilefuse("run", model, *files, "-o", ".", *flags)
        assert_close(np.load(tmp_path / "y.npy"), inputs.expected(), dtype)
