"""Arrays in the GPU's memory. The checks run in a process of their own, which preloads the emulator."""

import ctypes
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest

CUDA = 2


class Described(ctypes.Structure):
    """The start of DLPack's DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )

    @classmethod
    def of(cls, capsule):
        pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        return cls.from_address(pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor"))


class Foreign:
    """Another library's array, from before DLPack had versions. `edit` changes what it exports."""

    def __init__(self, array, edit=lambda described: None, ordinal=0):
        self.array, self.edit, self.ordinal, self.streams = array, edit, ordinal, []

    def __dlpack_device__(self):
        return CUDA, self.ordinal

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        capsule = self.array.__dlpack__()
        self.edit(Described.of(capsule))
        return capsule


def session_of(graph, target="cuda"):
    import tilefuse

    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> model {graph}')
    return tilefuse.Session(tilefuse.compile(model, target=target))


def check_outputs_stay_on_the_gpu_and_come_back_as_inputs():
    session = session_of("(float[2, 3] x) => (y, h) { y = Add(x, x)  h = Cast<to = 16>(y) }")
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    first = session.run({"x": x}, outputs_on="cuda")
    capsule = first["h"].__dlpack__(stream=1)
    described = Described.of(capsule)
    assert (*described.device, described.code, described.bits, described.shape[:2]) == (
        CUDA,
        0,
        4,
        16,
        [2, 3],
    )
    assert first["h"].__dlpack_device__() == (CUDA, 0)

    foreign = Foreign(first["y"])
    second = session.run({"x": foreign})
    assert len(foreign.streams) == 1 and isinstance(foreign.streams[0], int)
    assert (second["h"].shape, second["h"].dtype) == ((2, 3), ml_dtypes.bfloat16)
    np.testing.assert_array_equal(second["h"].numpy(), 4 * x)
    np.testing.assert_array_equal(session.run({"x": second["y"]}, outputs_on="cpu")["y"], 8 * x)
    np.testing.assert_array_equal(first["y"].numpy(), 2 * x)
    assert type(session.run({"x": x})["y"]) is np.ndarray


def check_what_does_not_suit_is_refused():
    from tilefuse import Error

    graph = "(float[2, 3] x) => (y, i, small) { y = Neg(x)  i = Cast<to = 6>(x)  small = Cast<to = 10>(x) }"
    session, x = session_of(graph), np.ones((2, 3), np.float32)
    outputs = session.run({"x": x}, outputs_on="cuda")

    def transpose(described):
        described.strides[0], described.strides[1] = 1, 2

    for given, message in [
        (outputs["i"], "'x' is int32, but the model takes float32"),
        (outputs["small"], "'x' is float16, but the model takes float32"),
        (Foreign(outputs["y"], transpose), "must be dense"),
        (Foreign(outputs["y"], ordinal=1), "is on GPU 1, but the session runs on GPU 0"),
    ]:
        with pytest.raises(Error, match=message):
            session.run({"x": given})
    on_cpu = session_of(graph, "cpu")
    with pytest.raises(Error, match="not in the CPU's memory"):
        on_cpu.run({"x": outputs["y"]})
    with pytest.raises(Error, match="outputs_on is 'cuda'"):
        on_cpu.run({"x": x}, outputs_on="cuda")
    with pytest.raises(Error, match="no tensor of a type that DLPack has"):
        session_of("(float[2, 3] x) => (y) { y = Cast<to = 22>(x) }").run({"x": outputs["y"]})
    with pytest.raises(BufferError):
        outputs["y"].__dlpack__(dl_device=(1, 0))


@pytest.mark.parametrize("check", [name for name in list(globals()) if name.startswith("check_")])
def test_on_the_emulator(library, check):
    subprocess.run(
        [sys.executable, __file__, check], env=os.environ | {"LD_PRELOAD": str(library)}, check=True
    )


if __name__ == "__main__":
    globals()[sys.argv[1]]()
