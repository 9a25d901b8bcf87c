"""examples/transcribe.py, on sentences that a piper voice speaks."""

import json
import re
import wave

import numpy as np
import onnxruntime
import pytest

from models import speech
from models.fetch import fetch_file
from tests.python.common import ROOT, python

EXAMPLE = ROOT / "examples" / "transcribe.py"
SENTENCES = {
    "the weather is very cold this morning": "ðə wˈɛðɚɹ ɪz vˈɛɹi kˈoʊld ðɪs mˈɔːɹnɪŋ.",  # noqa: RUF001
    "please open the window": "plˈiːz ˈoʊpən ðə wˈɪndoʊ.",  # noqa: RUF001
}


def save_wav(path, samples, rate, channels=1):
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(np.repeat(np.int16(samples * 30000), channels).tobytes())


def test_each_window_of_a_long_recording(tmp_path):
    repository, name = speech.PIPER
    settings = json.loads(fetch_file(repository, f"{name}.json").read_text(encoding="utf-8"))
    voice, rate = onnxruntime.InferenceSession(speech.piper()), settings["audio"]["sample_rate"]
    assert rate != 16000
    recording = np.zeros(35 * rate)
    for window, phonemes in enumerate(SENTENCES.values()):
        ids = np.array(
            [
                [
                    one
                    for phoneme in f"^{'_'.join(['', *phonemes, ''])}$"
                    for one in settings["phoneme_id_map"][phoneme]
                ]
            ]
        )
        inputs = {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.float32([0, 1, 0])}
        sound = voice.run(None, inputs)[0].ravel()
        recording[30 * rate * window :][: len(sound)] = sound / np.abs(sound).max()
    save_wav(tmp_path / "speech.wav", recording, rate, channels=2)
    printed, warnings = python(EXAMPLE, tmp_path / "speech.wav")
    assert re.sub("[.,!]", "", printed.lower()).splitlines() == list(SENTENCES)
    assert "one sequence at a time" not in warnings


@pytest.mark.parametrize("content", [b"This is some text, and no recording.", b""])
def test_a_file_that_is_no_recording(tmp_path, content):
    (tmp_path / "speech.wav").write_bytes(content)
    assert python(EXAMPLE, tmp_path / "speech.wav", status=1)[1].startswith("cannot transcribe")
