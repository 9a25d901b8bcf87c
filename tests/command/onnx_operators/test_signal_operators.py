"""Fourier transforms against NumPy's."""

import numpy as np
import pytest

from tests.command.model import assert_same_bits, assert_within
from tests.command.operators import assert_close, symbolic

KINDS = [(0, 0, np.fft.fft), (1, 0, np.fft.ifft), (0, 1, np.fft.rfft), (1, 1, np.fft.irfft)]


def parts(z, dtype=np.float32):
    return np.stack([z.real, z.imag] if np.iscomplexobj(z) else [z], -1).astype(dtype)


def transforms(lengths):
    """Of the real signals r and the complex ones c: nodes, their outputs, and NumPy's answers to them."""
    cases = [(n, *kind, x) for n in range(len(lengths)) for kind in KINDS for x in "rc"]
    cases = [case for case in cases if case[-2:] != (np.fft.rfft, "c")]
    nodes = " ".join(
        f"y{i} = DFT<inverse = {inverse}, onesided = {onesided}>({x}, n{n}, axis)"
        for i, (n, inverse, onesided, _, x) in enumerate(cases)
    )

    def answers(r, c):
        signals = {"r": r[..., 0].astype(float), "c": c @ [1, 1j]}
        return [parts(exact(signals[x], lengths[n], 1), r.dtype) for n, _, _, exact, x in cases]

    constants = {f"n{n}": np.array(length) for n, length in enumerate(lengths)} | {"axis": np.array(-3)}
    return nodes, " ".join(f"y{i}" for i in range(len(cases))), constants, answers


@pytest.mark.parametrize(
    ("dtype", "is_symbolic", "flags", "share"),
    [
        (np.float32, False, [], 2e-6),
        (np.float32, True, [], 2e-6),
        (np.float32, True, ["--reference"], 2e-7),
        (np.float64, True, [], 1e-13),
    ],
)
def test_a_transform_cuts_or_pads_its_signal(build, random, dtype, is_symbolic, flags, share):
    """The lengths have each radix, and primes that need a convolution, whole and halved."""
    nodes, outputs, constants, answers = transforms([1, 2, 5, 17, 34, 96, 98, 2 * 11 * 13, 225, 1009])
    signals = {x: random.normal(size=(2, 101, 3, count)).astype(dtype) for x, count in (("r", 1), ("c", 2))}
    shapes = symbolic(signals, "r c") if is_symbolic else None
    model = build(nodes, signals | constants, "r c", outputs, shapes)
    for actual, expected in zip(model.run(*flags), answers(**signals), strict=True):
        assert_within(actual, expected, share)


def test_one_plan_takes_any_length(build, random):
    model = build("y = DFT(x)", {"x": np.ones((1, 1, 2), np.float32)}, shapes={"x": [1, "n", 2]})
    assert [(step["op"], step["tuned"]) for step in model.inspect()["steps"]] == [("Fourier", True)]
    for length in 2**18, 100_003:
        x = random.standard_normal((1, length, 2), np.float32)
        assert_within(model.run_plan(x=x), parts(np.fft.fft(x @ [1, 1j])))


@pytest.mark.parametrize("length", [400, 401])
def test_a_spectrum_depends_on_its_signal_alone(build, random, length):
    x = random.standard_normal((99, length, 1), np.float32)
    model = build("y = DFT(x)", {"x": x}, shapes={"x": ["batch", length, 1]})
    together = model.run("--threads", 3)
    assert_same_bits(model.run("--threads", 1), together)
    assert_same_bits(model.run(x=x[5:6]), together[5:6])


def test_a_short_transform_is_a_product(build):
    model = build("y = DFT(x)", {"x": np.ones((3, 16, 1), np.float32)})
    assert [step["op"] for step in model.inspect()["steps"]] == ["MatMul"]


@pytest.mark.parametrize("inputs", ["x", "x step n"])
@pytest.mark.parametrize(("step", "length"), [(1, 7), (7, 7), (9, 7), (3, 100), (2**40, 99)])
def test_frames_may_overlap_or_leave_gaps(build, random, inputs, step, length):
    tensors = {
        "x": random.standard_normal((2, 100, 2), np.float32),
        "step": np.array(step),
        "n": np.array(length),
    }
    model = build("y = STFT<onesided = 0>(x, step, , n)", tensors, inputs, shapes={"x": ["b", "t", 2]})
    frames = np.lib.stride_tricks.sliding_window_view(tensors["x"] @ [1, 1j], length, 1)[:, ::step]
    assert_within(model.run(), parts(np.fft.fft(frames)))


def test_a_spectrogram(build, random):
    tensors = {"x": random.standard_normal((2, 1500), np.float32), "step": np.array(160), "n": np.array(400)}
    model = build("w = HannWindow(n) y = STFT(x, step, w)", tensors, shapes=symbolic(tensors, "x"))
    frames = np.lib.stride_tricks.sliding_window_view(tensors["x"], 400, 1)[:, ::160]
    assert_close(model.run(), [parts(np.fft.rfft(frames * np.hanning(401)[:-1]))], tolerance=1e-4)


@pytest.mark.parametrize(
    ("shape", "complaint"),
    [((1, 4, 3), "size 1 or 2"), ((1, 99, 0), "size 1 or 2"), ((1, 0, 1), "no points")],
)
def test_a_refusal(build, shape, complaint):
    tensors = {"x": np.ones(shape, np.float32)}
    for shapes in None, symbolic(tensors, "x"):
        assert complaint in build("y = DFT(x)", tensors, shapes=shapes).refusal()
