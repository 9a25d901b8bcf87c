"""Each option of the compiler gives the same plan from the command, from C and from Python."""

import ctypes
import re

import numpy as np
import onnx
import pytest
import tilefuse as package

from tests.python.common import DECODER, EXPORTS

BERT = EXPORTS / "bert.onnx"
IMAGES = EXPORTS.parents[1] / "runtime" / "plans" / "v1_images" / "model.onnxtxt"

# The model, Python's arguments, the command's flags, and C's options. The last of each must change the plan.
CASES = [
    (BERT, {"dims": {"batch_size": 2}}, "--dim batch_size=2", "dim:batch_size=2"),
    (BERT, {"fuse": False}, "--no-fuse", "fuse:0"),
    (BERT, {"tile": (8, 32, 128)}, "--tile 8x32x128", "tile:8x32x128"),
    (BERT, {"split_k": 2}, "--split-k 2", "split_k:2"),
    (
        BERT,
        {"quantize": "int4", "block_size": 64},
        "--quantize int4 --block-size 64",
        "quantize:int4 block_size:64",
    ),
    (
        BERT,
        {"quantize": "int8", "activations": "int8"},
        "--quantize int8 --activations int8",
        "quantize:int8 activations:int8",
    ),
    (
        BERT,
        {"quantize": "int8", "exclude": ["query"]},
        "--quantize int8 --exclude query",
        "quantize:int8 exclude:query",
    ),
    (
        BERT,
        {"tensor_parallel": 2, "comm_turns": 3},
        "--tensor-parallel 2 --comm-turns 3",
        "tensor_parallel:2 comm_turns:3",
    ),
    (
        BERT,
        {"quantize": "int4", "rounding": "nearest"},
        "--quantize int4 --rounding nearest",
        "quantize:int4 rounding:nearest",
    ),
    (IMAGES, {"winograd": False}, "--no-winograd", "winograd:false"),
    (BERT, {"target": "cuda", "tf32": True}, "--target cuda --tf32", "target:cuda tf32:true"),
    (DECODER, {"paged_kv": True}, "--paged-kv", "paged_kv:1"),
    (
        DECODER,
        {"paged_kv": True, "kv_type": "float16"},
        "--paged-kv --kv-type f16",
        "paged_kv:1 kv_type:float16",
    ),
    (DECODER, {"paged_kv": True, "kv_type": "f16"}, "--paged-kv --kv-type float16", "paged_kv:1 kv_type:f16"),
    (
        DECODER,
        {"paged_kv": True, "tokenizer": "other"},
        "--paged-kv --tokenizer-folder other",
        "paged_kv:1 tokenizer_folder:other",
    ),
    (
        "merged.onnx",
        {"paged_kv": True, "encoder": "first.onnx"},
        "--paged-kv --encoder first.onnx",
        "paged_kv:1 encoder:first.onnx",
    ),
    ("model.onnx", {"keep_inputs": ["bias"]}, "--keep-input bias", "keep_input:bias"),
    ("model.onnx", {"shapes": {"x": ["n", 2]}}, "--shape x=n,2", "shape:x=n,2"),
    (
        "model.onnx",
        {"shapes": {"x": ["n"]}, "hints": {"n": 1}},
        "--shape x=n --hint n=1",
        "shape:x=n hint:n=1",
    ),
    ("model.onnx", {"data_folder": "other"}, "--data-folder other", "data_folder:other"),
]


@pytest.fixture
def small_model(tmp_path, monkeypatch):
    """Its one weight is external, and is another in the folder `other`."""
    monkeypatch.chdir(tmp_path)
    for folder, bias in (tmp_path / "other", 2), (tmp_path, 1):
        folder.mkdir(exist_ok=True)
        graph = "m (float[1] x, float[1] bias) => (y) { sum = Add(x, bias)  y = Squeeze(sum) }"
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 17]> {graph}')
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([bias]), "bias"))
        onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    (tmp_path / "other" / "tokenizer.json").write_text("{}")
    (tmp_path / "merged.onnx").symlink_to(EXPORTS / "t5" / "decoder_model_merged.onnx")
    (tmp_path / "first.onnx").symlink_to(EXPORTS / "t5" / "encoder_model.onnx")


def compile_in_c(build_folder, model, options, plan):
    library = ctypes.CDLL(build_folder / "lib" / "libtilefuse_compiler.so")
    words = [word.encode() for option in options.split() for word in option.split(":")]
    handle = ctypes.c_void_p()
    array = (ctypes.c_char_p * (len(words) + 2))(*words)
    assert library.tilefuse_compile_file(str(model).encode(), array, ctypes.byref(handle)) == 0
    assert library.tilefuse_plan_save(handle, bytes(plan)) == 0
    library.tilefuse_plan_free(handle)
    return plan.read_bytes()


@pytest.mark.parametrize(("model", "arguments", "flags", "options"), CASES, ids=[case[2] for case in CASES])
def test_all_three_agree(tilefuse, build_folder, small_model, tmp_path, model, arguments, flags, options):
    if "cuda" in flags and "cuda" not in tilefuse("--version").stdout:
        pytest.skip("the module for CUDA was not built")

    def in_python(**given):
        package.compile(model, **given).save(tmp_path / "python.plan")
        return (tmp_path / "python.plan").read_bytes()

    tilefuse("compile", model, "-o", "command.plan", *flags.split())
    expected = (tmp_path / "command.plan").read_bytes()
    assert in_python(**arguments) == expected
    assert compile_in_c(build_folder, model, options, tmp_path / "c.plan") == expected
    assert in_python(**dict(list(arguments.items())[:-1])) != expected


# These do not compile without their last option.
AIMS = [
    ({"quantize": "auto", "size": 120_000}, "--quantize auto --size 0.12MB", "quantize:auto size:120kB"),
    ({"quantize": "auto", "bits": 5.25}, "--quantize auto --bits 5.25", "quantize:auto bits:5.25"),
]


@pytest.mark.parametrize(("arguments", "flags", "options"), AIMS)
def test_all_three_agree_on_an_aim(tilefuse, build_folder, tmp_path, arguments, flags, options):
    tilefuse("compile", BERT, "-o", "command.plan", *flags.split())
    package.compile(BERT, **arguments).save(tmp_path / "python.plan")
    expected = (tmp_path / "command.plan").read_bytes()
    assert (tmp_path / "python.plan").read_bytes() == expected
    assert compile_in_c(build_folder, BERT, options, tmp_path / "c.plan") == expected


def test_the_cases_cover_the_table():
    with pytest.raises(package.Error) as refusal:
        package._native.compile_file(BERT, [("unknown", b"")], [])
    listed = re.findall(r"'(\w+)'", str(refusal.value).partition("the options are")[2])
    assert set(listed) == {
        option.partition(":")[0] for *_, options in CASES + AIMS for option in options.split()
    }
