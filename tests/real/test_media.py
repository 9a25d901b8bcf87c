"""Models for images and speech, against ONNX Runtime with its optimizer off."""

import numpy as np
import pytest
import tilefuse

from models import speech, vision
from tests.real.peer import open_peer


class Pair:
    """One plan for all sizes, saved and loaded, beside the peer."""

    def __init__(self, model, folder):
        tilefuse.compile(model).save(folder / "model.plan")
        self.plan = tilefuse.Plan.load(folder / "model.plan")
        self.session = tilefuse.Session(self.plan)
        self.peer = open_peer(model)

    def agreed(self, inputs, tolerance=1e-4):
        """Gives tilefuse's outputs, once each is within a relative error of the peer's."""
        outputs = self.session.run(inputs)
        for (name, actual), expected in zip(outputs.items(), self.peer.run(None, inputs), strict=True):
            assert actual.shape == expected.shape, name
            assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected), name
        return outputs


def test_resnet_at_several_sizes(tmp_path):
    resnet = Pair(vision.export_resnet(tmp_path), tmp_path)
    for sizes in (1, 224, 224), (3, 97, 130):
        resnet.agreed(vision.example_images(*sizes))


def test_vit(tmp_path):
    Pair(vision.export_vit(tmp_path), tmp_path).agreed(vision.example_images(2))


@pytest.fixture(scope="module")
def voice(tmp_path_factory):
    return Pair(speech.piper(), tmp_path_factory.mktemp("piper"))


@pytest.mark.parametrize("count", [1, 40, 7])
def test_a_piper_voice_without_noise(voice, count):
    assert voice.agreed(speech.phonemes(count), 1e-3)["output"].size > 256 * count


def test_a_piper_voice_with_noise_is_as_loud_and_repeats_only_from_its_seed(voice):
    def speak(*noises):
        session = tilefuse.Session(voice.plan, seed=1)
        return [session.run(speech.phonemes(40, noise))["output"] for noise in noises]

    noisy, again, quiet = speak(0.6, 0.6, 0)
    assert not np.array_equal(noisy, again)
    np.testing.assert_array_equal(speak(0.6)[0], noisy)
    assert not np.array_equal(noisy, quiet)
    assert 0.5 < noisy.std() / quiet.std() < 2


def test_whisper_through_both_branches_of_its_decoder(tmp_path):
    encoded = Pair(speech.whisper_encoder(), tmp_path).agreed(speech.spectrogram())["last_hidden_state"]
    decoder = Pair(speech.whisper_decoder(), tmp_path)
    presents = outputs = decoder.agreed(speech.decoder_inputs(encoded, speech.WHISPER_PROMPT))
    for _ in range(3):
        token = int(outputs["logits"][0, -1].argmax())
        outputs = decoder.agreed(speech.decoder_inputs(encoded, [token], presents))
        presents = presents | {name: value for name, value in outputs.items() if ".decoder." in name}
