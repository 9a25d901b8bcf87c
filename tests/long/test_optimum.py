"""Optimum's pipelines, with tilefuse's sessions in place of ONNX Runtime's."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tools import environment

# Optimum also imports ONNX Runtime's tools for quantizing, so only the classes that run models are swapped.
PROGRAM = """
import json, sys
import tilefuse, onnxruntime
runtime, folder, binds, classifier, translator = sys.argv[1:]
if runtime == "tilefuse":
    for name in "InferenceSession", "SessionOptions", "IOBinding":
        setattr(onnxruntime, name, getattr(tilefuse, name))
from optimum.onnxruntime import ORTModelForSeq2SeqLM, ORTModelForSequenceClassification
from transformers import AutoTokenizer, pipeline

def run(task, kind, name, texts, **options):
    model = kind.from_pretrained(f"{folder}/{task}", use_io_binding=binds == "True")
    session = getattr(model, "decoder", model).session
    assert type(session).__module__.startswith(runtime)
    return pipeline(task, model, tokenizer=AutoTokenizer.from_pretrained(name))(texts, **options)

texts = ["A fine film.", "It was dull, and it went on for far too long."]
print(json.dumps([
    run("text-classification", ORTModelForSequenceClassification, classifier, texts, batch_size=2),
    run("translation_en_to_de", ORTModelForSeq2SeqLM, translator, texts, num_beams=2, max_new_tokens=20),
]))
"""
MODELS = {
    "text-classification": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "translation_en_to_de": "google-t5/t5-small",
}


@pytest.fixture(scope="module")
def python():
    path = f"{environment.ensure_optimum()}{os.pathsep}{os.environ['PYTHONPATH']}"

    def run(*words):
        words = [sys.executable, *map(str, words)]
        done = subprocess.run(
            words, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="module")
def exports(python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    for task, name in MODELS.items():
        python("-m", "optimum.exporters.onnx", "--model", name, folder / task)
    return folder


@pytest.mark.parametrize("binds", [False, True])
def test_pipelines_answer_as_with_onnx_runtime(python, exports, binds):
    (labels, texts), (expected_labels, expected_texts) = (
        json.loads(python("-c", PROGRAM, runtime, exports, binds, *MODELS.values()))
        for runtime in ("tilefuse", "onnxruntime")
    )
    assert [one["label"] for one in labels] == ["POSITIVE", "NEGATIVE"]
    np.testing.assert_allclose(
        [one["score"] for one in labels], [one["score"] for one in expected_labels], atol=1e-5
    )
    assert texts == expected_texts
    assert "Film" in texts[0]["translation_text"]
