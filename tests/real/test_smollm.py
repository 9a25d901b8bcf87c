"""SmolLM2-135M-Instruct writes what ONNX Runtime's plain loop writes, and that makes sense."""

import json
import subprocess

import numpy as np
import pytest
from onnxruntime import GraphOptimizationLevel

from models.llama import export
from models.smollm import SMOLLM, chat_prompt, tokenizer
from tests.real.peer import open_peer

QUESTION = "What is the capital of France? Describe it in detail."
STEPS = 64


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = export(SMOLLM, tmp_path_factory.mktemp("smollm"))
    yield path
    # pytest keeps its last few runs' folders, and these files are large.
    for file in path.parent.iterdir():
        file.unlink()


@pytest.fixture(scope="module")
def compile_paged(command, model):
    def run(name, *flags):
        plan = model.with_name(f"{name}.plan")
        subprocess.run([command, "compile", model, "-o", plan, "--paged-kv", *flags], check=True)
        return plan

    return run


@pytest.fixture(scope="module")
def plan(compile_paged):
    return compile_paged("float32")


@pytest.fixture(scope="module")
def peer_tokens(model):
    # Without folded constants it would transpose the embedding in every step.
    peer = open_peer(model, GraphOptimizationLevel.ORT_ENABLE_BASIC)
    pasts = peer.get_inputs()[2:]
    cache = [np.zeros((1, past.shape[1], 0, past.shape[3]), np.float32) for past in pasts]
    tokens = list(chat_prompt(QUESTION))
    for _ in range(STEPS):
        inputs = {past.name: value for past, value in zip(pasts, cache)}
        inputs["input_ids"] = np.array([tokens[cache[0].shape[2] :]])
        inputs["attention_mask"] = np.ones((1, len(tokens)), np.int64)
        logits, *cache = peer.run(None, inputs)
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[-STEPS:]


@pytest.fixture
def answer(tilefuse):
    """Gives the new tokens and the whole report."""

    def run(plan, *flags, question=QUESTION):
        prompt = ",".join(map(str, chat_prompt(question)))
        result = tilefuse("generate", plan, "--prompt", prompt, "--max-new-tokens", STEPS, "--json", *flags)
        report = json.loads(result.stdout)
        return report["sequences"][0]["tokens"], report

    return run


def test_float32_gives_the_peers_tokens_and_knows_the_answer(answer, plan, peer_tokens):
    tokens, _ = answer(plan)
    assert tokens == peer_tokens
    assert "Paris" in tokenizer().decode(tokens)


def test_speculation_saves_steps_and_changes_no_token(answer, plan, peer_tokens):
    tokens, report = answer(plan, "--speculate", 4)
    assert tokens == peer_tokens
    assert 0 < report["accepted_tokens"] < report["drafted_tokens"]
    assert report["steps"] < STEPS


# It has three heads of keys and values, which two ranks share unevenly.
@pytest.mark.parametrize("ranks", [2, 3])
def test_tensor_parallel_gives_the_peers_tokens(answer, compile_paged, peer_tokens, ranks):
    tokens, _ = answer(compile_paged("sharded", "--tensor-parallel", str(ranks)))
    assert tokens == peer_tokens


def test_int4_still_answers_and_ends_its_turn(answer, compile_paged):
    plan = compile_paged(
        "int4", "--quantize", "int4", "--rounding", "nearest", "--activations", "int8", "--kv-type", "f16"
    )
    end_of_turn = tokenizer().token_to_id("<|im_end|>")
    tokens, report = answer(plan, "--stop", end_of_turn, question="What is the capital of France?")
    assert "The capital of France is Paris" in tokenizer().decode(tokens)
    assert (tokens[-1], report["sequences"][0]["finish"]) == (end_of_turn, "stop")
