"""Fourier transforms against NumPy's."""

import numpy as np
import pytest

from tests.command.operators import assert_close, symbolic


def parts(z):
    return np.stack([z.real, z.imag] if np.iscomplexobj(z) else [z], -1).astype(np.float32)


@pytest.mark.parametrize("length", [5, 8, 21])
@pytest.mark.parametrize(
    ("inverse", "onesided", "exact"),
    [(0, 0, np.fft.fft), (1, 0, np.fft.ifft), (0, 1, np.fft.rfft), (1, 1, np.fft.irfft)],
)
def test_a_transform_cuts_or_pads_its_signal(build, random, length, inverse, onesided, exact):
    z = random.normal(size=(2, 7, 3))
    z = z if exact is np.fft.rfft else z + 1j * random.normal(size=z.shape)
    tensors = {"x": parts(z), "n": np.array(length), "axis": np.array(-3)}
    nodes = f"y = DFT<inverse = {inverse}, onesided = {onesided}>(x, n, axis)"
    model = build(nodes, tensors, shapes={"x": ["a", "b", "c", tensors["x"].shape[-1]]})
    assert_close(model.run(), [parts(exact(z, length, 1))])


def test_a_spectrogram(build, random):
    tensors = {"x": random.standard_normal((2, 1500), np.float32), "step": np.array(160), "n": np.array(400)}
    model = build("w = HannWindow(n) y = STFT(x, step, w)", tensors, shapes=symbolic(tensors, "x"))
    frames = np.lib.stride_tricks.sliding_window_view(tensors["x"], 400, 1)[:, ::160]
    assert_close(model.run(), [parts(np.fft.rfft(frames * np.hanning(401)[:-1]))], tolerance=1e-4)


@pytest.mark.parametrize("shapes", [None, {"x": [1, "n", 1]}])
def test_a_long_transform_is_refused(build, shapes):
    model = build("y = DFT(x)", {"x": np.ones((1, 4097, 1), np.float32)}, shapes=shapes)
    assert "over 4096 points" in model.refusal()
