"""Running plans on arrays of every kind."""

import ctypes
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import tilefuse
from onnx import TensorProto, helper, save

from tests.python.common import EXPORTS, python, raises

SUBTRACT = "(float[n, 3] a, float[n, 3] b) => (float[n, 3] y) { y = Sub(a, b) }"
ONES = np.ones((2, 3), np.float32)
TYPES = """BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 FLOAT16 FLOAT DOUBLE BFLOAT16 FLOAT8E4M3FN
    FLOAT8E4M3FNUZ FLOAT8E5M2 FLOAT8E5M2FNUZ FLOAT8E8M0 FLOAT4E2M1 INT4 UINT4 INT2 UINT2"""


class Foreign:
    """An array that has only DLPack. `code` replaces its type's, for those that NumPy does not export."""

    def __init__(self, array, code=None, device=1):
        self.array, self.code, self.device = array, code, device

    def __dlpack__(self):
        capsule = self.array.__dlpack__()
        address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = address_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_int32.from_address(address + 8).value = self.device
        if self.code is not None:
            ctypes.c_uint8.from_address(address + 20).value = self.code
        return capsule


@pytest.fixture
def subtract(compile_graph):
    return tilefuse.Session(compile_graph(SUBTRACT))


@pytest.fixture
def casts(tmp_path):
    """Makes a session that widens `narrow` to floats, and narrows the floats of `wide`."""

    def make(name):
        kind, floats = getattr(TensorProto, name), TensorProto.FLOAT
        info = helper.make_tensor_value_info
        graph = helper.make_graph(
            [
                helper.make_node("Cast", ["narrow"], ["widened"], to=floats),
                helper.make_node("Cast", ["wide"], ["narrowed"], to=kind),
            ],
            "casts",
            [info("narrow", kind, ["m", "n"]), info("wide", floats, ["m", "n"])],
            [info("widened", floats, None), info("narrowed", kind, None)],
        )
        save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 25)]), tmp_path / "casts.onnx")
        return tilefuse.Session(tilefuse.compile(tmp_path / "casts.onnx"))

    return make


@pytest.mark.parametrize("name", ["bert", "gpt2"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_matches_pytorch(name, ranks):
    plan = tilefuse.compile(EXPORTS / f"{name}.onnx", tensor_parallel=ranks)
    session, saved = tilefuse.Session(plan), np.load(EXPORTS / f"{name}.npz")
    for run in {key.split("/")[0] for key in saved}:
        outputs = session.run({info.name: saved[f"{run}/in/{info.name}"] for info in plan.inputs[::-1]})
        assert list(outputs) == [info.name for info in plan.outputs]
        for output, actual in outputs.items():
            np.testing.assert_allclose(actual, saved[f"{run}/out/{output}"], rtol=0, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", TYPES.split())
@pytest.mark.parametrize("shape", [(3, 5), (0, 2)])
def test_every_type_goes_in_and_comes_out(casts, random, name, shape):
    dtype = helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name))
    values = [v for v in np.float32([-2, -1, 0, 1, 2, 3, 4]) if np.int8(v).astype(dtype).astype(float) == v]
    wide = random.choice(values, shape)
    outputs = casts(name).run({"narrow": wide.T.copy().astype(dtype).T, "wide": wide})
    np.testing.assert_array_equal(outputs["widened"], wide, strict=True)
    assert (outputs["narrowed"].dtype, outputs["narrowed"].shape) == (dtype, shape)
    assert outputs["narrowed"].tobytes() == wide.astype(dtype).tobytes()


@pytest.mark.parametrize(
    ("name", "code"), [("BFLOAT16", 4), ("FLOAT8E4M3FN", 10), ("FLOAT8E5M2", 12), ("BOOL", 6), ("INT64", 0)]
)
def test_dlpack_brings_types_that_numpy_lacks(casts, name, code):
    wide = np.float32([[0, 1, 1], [1, 0, 0]])
    narrow = wide.astype(helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name)))
    foreign = Foreign(narrow.view(f"u{narrow.itemsize}"), code)
    assert casts(name).run({"narrow": foreign, "wide": wide})["widened"].tolist() == wide.tolist()


def misaligned(array):
    return np.frombuffer(b"x" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "arrange",
    [
        np.asfortranarray,
        misaligned,
        lambda a: a[::-1].copy()[::-1],
        lambda a: np.repeat(a, 2, 1)[:, ::2],
        lambda a: np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape),
        lambda a: a.view(np.recarray),
        Foreign,
        lambda a: Foreign(np.asfortranarray(a)),
    ],
)
def test_any_layout_is_read_rightly(subtract, random, arrange):
    a = random.random((2, 3), np.float32)
    assert subtract.run({"a": arrange(a), "b": ONES})["y"].tolist() == (a - 1).tolist()


def test_scalars(compile_graph):
    session = tilefuse.Session(compile_graph("(float a, float b) => (float y) { y = Sub(a, b) }"))
    y = session.run({"a": np.float32(5), "b": Foreign(np.array(2, np.float32))})["y"]
    assert (y.shape, y) == ((), 3)


def test_dense_arrays_are_neither_copied_nor_kept(casts):
    session, wide = casts("BFLOAT16"), np.ones((1000, 1000), np.float32)
    narrow = wide.astype(ml_dtypes.bfloat16)

    def bytes_allocated(inputs):
        tracemalloc.start()
        session.run(inputs)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    references = sys.getrefcount(wide), sys.getrefcount(narrow)
    assert bytes_allocated({"narrow": narrow, "wide": Foreign(wide)}) < 100_000
    assert bytes_allocated({"narrow": narrow.T, "wide": wide}) >= narrow.nbytes
    assert (sys.getrefcount(wide), sys.getrefcount(narrow)) == references


def test_outputs_are_the_callers_own(compile_graph):
    session = tilefuse.Session(compile_graph("(float[n, 3] x) => (float[n, 3] y) { y = Identity(x) }"))
    x = ONES.copy()
    first = session.run({"x": x})["y"]
    first += 1
    session.run({"x": x * 9})
    del session
    assert (first.tolist(), x.tolist()) == ((ONES * 2).tolist(), ONES.tolist())


def test_a_paged_cache_is_written_in_place_or_refused(decoder, greedy):
    session = tilefuse.Session(decoder)
    pools = {info.name: np.zeros((2, 1, 16, 16), np.float32) for info in decoder.inputs[7:]}

    def run(token, position, **replaced):
        values = token, position, position + 1, position, 0, [0], 0
        inputs = {info.name: np.array([value]) for info, value in zip(decoder.inputs, values)}
        return session.run(inputs | pools | replaced)["logits"].argmax()

    assert [run(token, position) for position, token in enumerate([5, 90, 17])][-1:] == greedy([5, 90, 17], 1)
    name, pool = next(iter(pools.items()))
    assert pool.any()
    for unfit in np.asfortranarray(pool), np.broadcast_to(pool, pool.shape), Foreign(pool):
        with raises("invalid_argument", f"'{name}' is written in place"):
            run(5, 0, **{name: unfit})


class Refusing:
    def __dlpack__(self, **_):
        raise BufferError("it requires a gradient")


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"a": ONES}, "missing inputs: 'b'"),
        ({"a": ONES, "b": ONES, "c": ONES}, r"no input 'c'; its inputs are \['a', 'b'\]"),
        ([ONES, ONES], "the inputs are a list"),
        ({"a": ONES, "b": ONES.tolist()}, "'b' is a list"),
        ({"a": ONES, "b": None}, "'b' is a NoneType"),
        ({"a": ONES, "b": np.ones((2, 3))}, "'b' is float64, but the model takes float32"),
        ({"a": ONES, "b": ONES.astype(">f4")}, "'b' is >f4"),
        ({"a": ONES, "b": Foreign(ONES.astype(np.int32))}, "'b' is int32"),
        ({"a": ONES, "b": Foreign(ONES, device=2)}, "'b' is not in the CPU's memory"),
        ({"a": ONES, "b": Foreign(ONES, code=3)}, "DLPack type that tilefuse cannot read"),
        ({"a": ONES, "b": Refusing()}, "'b' cannot be read through DLPack: it requires a gradient"),
        ({"a": ONES, "b": ONES.T}, "'b'"),
        ({"a": ONES, "b": ONES[0]}, "'b'"),
        ({"a": ONES, "b": ONES[:1]}, "'b'"),
    ],
)
def test_a_wrong_input_is_named_and_the_session_goes_on(subtract, inputs, message):
    with raises("invalid_argument", message):
        subtract.run(inputs)
    assert subtract.run({"a": ONES * 3, "b": ONES})["y"].tolist() == (ONES * 2).tolist()


@pytest.mark.parametrize("threads", [-1, 1.5, "two"])
def test_a_wrong_number_of_threads(compile_graph, threads):
    with raises("invalid_argument", f"threads is {threads!r}"):
        tilefuse.Session(compile_graph(SUBTRACT), threads=threads)


def test_threads_may_share_a_session(subtract):
    def work(rows):
        a = np.full((rows * 1000, 3), rows, np.float32)
        return all((subtract.run({"a": a * 2, "b": a})["y"] == a).all() for _ in range(200))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, [1, 2, 3, 4]))


def test_other_threads_go_on_during_a_run(subtract):
    a, woken, ran = np.ones((100_000, 3), np.float32), threading.Event(), []
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Now only code that gives up the GIL lets another thread in.
    try:
        other = threading.Thread(target=lambda: ran.append(woken.wait()))
        other.start()
        woken.set()
        deadline = time.monotonic() + 30
        while not ran and time.monotonic() < deadline:
            subtract.run({"a": a, "b": a})
        assert ran
    finally:
        sys.setswitchinterval(interval)


def test_python_exits_cleanly_while_a_daemon_thread_runs(save_model, tmp_path):
    code = f"""
import threading, numpy, tilefuse
session, started = tilefuse.Session(tilefuse.compile({save_model(SUBTRACT)!r})), threading.Event()
def work(a=numpy.ones((10000, 3), "float32")):
    while True:
        session.run(dict(a=a, b=a))
        started.set()
threading.Thread(target=work, daemon=True).start()
started.wait()
"""
    assert python("-c", code, cwd=tmp_path) == ("", "")


def test_a_session_follows_sizes_that_depend_on_data_even_after_a_failure(compile_graph):
    graph = """(float[n] x, int64[1] count, int64[1] at) => (early, y) <int64[1] zero = {0}> {
        early = Neg(x)  tiled = Tile(early, count)  part = Slice(tiled, zero, at)  item = Gather(tiled, at)
        y = Add(part, item) }"""
    session = tilefuse.Session(compile_graph(graph))
    for length, count, at in [
        (3, 2, 4),
        (3, 2, 4),
        (3, 2, 1),
        (3, 1, 9),
        (900, 700, 5000),
        (3, -1, 0),
        (3, 2, 4),
    ]:
        x = np.arange(length, dtype=np.float32)
        inputs = {"x": x, "count": np.array([count]), "at": np.array([at])}
        if at >= length * count:
            with pytest.raises(tilefuse.Error, match=r"out of range|negative"):
                session.run(inputs)
            continue
        outputs, tiled = session.run(inputs), np.tile(-x, count)
        np.testing.assert_array_equal(outputs["early"], -x)
        np.testing.assert_array_equal(outputs["y"], tiled[:at] + tiled[at])
