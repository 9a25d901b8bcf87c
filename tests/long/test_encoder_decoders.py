"""Optimum's exports of flan-t5-small and whisper-tiny give transformers' tokens, several requests at once."""

import json
import os
import runpy
import shutil
import subprocess

import numpy as np
import pytest
import tilefuse

from tests.python.common import ROOT, python
from tools import environment

EXAMPLE = ROOT / "examples" / "transcribe.py"
COUNT = 60
T5, WHISPER = "google/flan-t5-small", "openai/whisper-tiny"
QUESTIONS = [
    "Translate to German: The house is wonderful, and the garden behind it is full of flowers.",
    "What is the capital of France?",
    "Write a story about a dog who goes to sea.",
    "Summarize: "
    + "The committee met on Tuesday to discuss the budget, and agreed to build a library. " * 12,
]
SENTENCES = [
    "The quick brown fox jumps over the lazy dog.",
    "Good morning. The train to London leaves at nine, and it will not wait for anyone.",
    "Please open the window.",
]
ANSWER = """
import json, sys
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
name, count, *texts = sys.argv[1:]
model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
inputs = [tokenizer(text, return_tensors="pt").input_ids for text in texts]
pairs = [(ids, model.generate(ids, max_new_tokens=int(count))) for ids in inputs]
print(json.dumps([[given[0].tolist(), answer[0].tolist()] for given, answer in pairs]))
"""
LISTEN = """
import json, sys, numpy
from transformers import WhisperForConditionalGeneration, WhisperProcessor
name, count, *files = sys.argv[1:]
model = WhisperForConditionalGeneration.from_pretrained(name)
processor = WhisperProcessor.from_pretrained(name)
results = []
for file in files:
    features = processor(numpy.load(file), sampling_rate=16000, return_tensors="pt").input_features
    numpy.save(file, features[0].numpy())
    options = dict(language="en", task="transcribe", max_new_tokens=int(count), return_dict_in_generate=True)
    tokens = model.generate(features, **options).sequences[0].tolist()
    results.append([tokens, processor.decode(tokens, skip_special_tokens=True).strip()])
print(json.dumps(results))
"""


def with_optimum(*words):
    path = f"{environment.ensure_optimum()}{os.pathsep}{os.environ['PYTHONPATH']}"
    return python(*words, env=os.environ | {"PYTHONPATH": path})[0]


def exported(name, folder):
    with_optimum("-m", "optimum.exporters.onnx", "--model", name, folder)
    return folder / "decoder_model_merged.onnx"


def assert_generated(model, requests, expected, **options):
    for ranks, how in (1, {}), (2, {"speculate": 3, "kv_block_size": 5}):
        generator = tilefuse.Generator(tilefuse.compile(model, paged_kv=True, tensor_parallel=ranks), **how)
        assert generator.unpaged_reason is None
        tokens = {
            generator.add(prompt, encoder_inputs=inputs, max_new_tokens=COUNT, **options): list(prompt)
            for prompt, inputs in requests
        }
        while not generator.is_idle():
            for progress in generator.step():
                tokens[progress.sequence] += progress.tokens
        assert list(tokens.values()) == expected
        assert generator.statistics().steps < max(map(len, expected))


def test_flan_t5(tmp_path):
    inputs, expected = zip(*json.loads(with_optimum("-c", ANSWER, T5, COUNT, *QUESTIONS)))
    assert max(map(len, expected)) > 40
    requests = [([0], {"input_ids": np.array(ids)}) for ids in inputs]
    assert_generated(exported(T5, tmp_path), requests, list(expected), stop_tokens=[1])


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng speaks the sentences")
def test_whisper(tmp_path):
    example = runpy.run_path(str(EXAMPLE))
    files, features = [tmp_path / f"{place}.npy" for place in range(len(SENTENCES))], []
    for sentence, file in zip(SENTENCES, files):
        subprocess.run(["espeak-ng", "-s", "140", "-w", file.with_suffix(".wav"), sentence], check=True)
        samples = example["read_wav"](file.with_suffix(".wav"))
        np.save(file, samples)
        features.append(example["log_mel"](samples, 80))
    expected, texts = zip(*json.loads(with_optimum("-c", LISTEN, WHISPER, COUNT, *files)))
    assert "London" in texts[1]
    np.testing.assert_allclose(features, [np.load(file) for file in files], rtol=0, atol=1e-3)

    model = exported(WHISPER, tmp_path / "whisper")
    settings = json.loads((model.parent / "generation_config.json").read_text())
    requests = [(tokens[:4], {"input_features": one}) for tokens, one in zip(expected, features)]
    banned = dict.fromkeys(settings["suppress_tokens"], -np.inf)
    assert_generated(
        model, requests, list(expected), stop_tokens=[settings["eos_token_id"]], logit_bias=banned
    )
    assert python(EXAMPLE, tmp_path / "1.wav", "--model", model.parent)[0] == f"{texts[1]}\n"
