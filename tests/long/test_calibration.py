"""Calibration on real models, judged on inputs that it has not seen."""

import pytest

from bench.accuracy import encoders
from bench.accuracy.decoders import Decoder
from models.smollm import SMOLLM
from tools.environment import ensure_clients


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    return Decoder(SMOLLM, tmp_path_factory.mktemp("smollm"))


@pytest.mark.parametrize(
    ("flags", "most_megabytes", "most_kl"),
    [
        ("int4", 80, 0.08),
        ("nvfp4", 80, 0.10),
        ("mxfp4", 76, 0.20),
        ("auto --size 86MB", 86, 0.05),
        ("auto --size 100MB", 100, 0.018),
    ],
)
def test_smollm_needs_no_data(smollm, flags, most_megabytes, most_kl):
    score = smollm.in_tilefuse(flags)
    assert score.size <= most_megabytes * 1e6
    assert score.kl <= most_kl


def test_minilm_keeps_its_embeddings_at_4_bits(tmp_path):
    size, alike, _ = encoders.minilm(tmp_path, has_text=True, quantize="int4")
    assert size < 20e6
    assert alike.mean() >= 0.99
    assert encoders.minilm(tmp_path, has_text=True, quantize="auto", size="16MB")[2].mean() >= 0.99


def test_resnet_in_int8_is_closer_than_onnx_runtimes(tmp_path):
    ensure_clients()
    resnet = encoders.ResNet(tmp_path)
    assert resnet.in_tilefuse()[1] < min(resnet.in_onnx_runtime(name)[1] for name in ("MinMax", "Percentile"))
