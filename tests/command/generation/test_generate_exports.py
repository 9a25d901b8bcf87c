"""Paged plans of real exporters' decoders, against their saved outputs and the unpaged model."""

import functools
import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.command.paging import Step, assert_greedy, draw_prompts, generate, prompt_flags
from tests.evaluator import evaluator_of

EXPORTS = Path(__file__).parents[1] / "exports"
FLOATS = ["gpt2", "llama", "llama_dynamo", "gemma2", "qwen3"]
# The saved outputs of these come from float activations, although the files ask for int8.
QUANTIZED = ["llama_nbits", "llama_genai_int4"]
PROMPTS = draw_prompts(256, 9, 1, 16, 100)
COUNT = 28


def saved_runs(name):
    """The inputs and the logits of each."""
    saved = np.load(EXPORTS / f"{name}.npz")
    for run in sorted({key.split("/")[0] for key in saved}):
        inputs = {key.split("/")[2]: saved[key] for key in saved if key.startswith(f"{run}/in/")}
        yield inputs, saved[f"{run}/out/logits"]


def pasts_in(inputs):
    return {name: value for name, value in inputs.items() if name.startswith("past")}


def inputs_for(name, tokens):
    """For all of one sequence, with no past."""
    sample, _ = next(saved_runs(name))
    inputs = {"input_ids": tokens, "attention_mask": [1] * len(tokens), "position_ids": range(len(tokens))}
    inputs = {key: np.int64([value]) for key, value in inputs.items() if key in sample}
    return inputs | {key: past[:1, :, :0] for key, past in pasts_in(sample).items()}


@pytest.fixture
def page(tilefuse):
    def compile_paged(name, *flags):
        tilefuse("compile", EXPORTS / f"{name}.onnx", "-o", "model.plan", "--paged-kv", *flags)

    return compile_paged


@pytest.fixture
def unpaged(tilefuse, tmp_path):
    def logits_of(name, flags, tokens):
        np.savez(tmp_path / "inputs.npz", **inputs_for(name, tokens))
        tilefuse("run", EXPORTS / f"{name}.onnx", "-i", "inputs.npz", "-o", "out", *flags)
        return np.load(tmp_path / "out" / "logits.npy")[0]

    return logits_of


@pytest.mark.parametrize("flags", ["", "--no-fuse", "--kv-type f16", "--tensor-parallel 3"])
@pytest.mark.parametrize("name", FLOATS + QUANTIZED)
def test_logits_are_the_saved_ones(tilefuse, tmp_path, page, name, flags):
    page(name, "--activations", "float", *flags.split())
    tokens, pasts, expected = [], [], []
    for inputs, logits in saved_runs(name):
        for row in np.flatnonzero(inputs["attention_mask"].all(-1)):  # Those without padding.
            tokens.append(inputs["input_ids"][row])
            pasts.append({key: past[row] for key, past in pasts_in(inputs).items()})
            expected.append(logits[row])
    assert len(tokens) >= 2
    actual = Step(tilefuse, tmp_path, tokens, pasts, block_size=4).run()
    expected = np.concatenate(expected)
    tolerance = expected.std() * (1e-2 if "f16" in flags else 5e-5)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", FLOATS)
def test_tokens_are_those_of_a_loop_over_onnxs_evaluator(tilefuse, name):
    evaluator = evaluator_of(onnx.load(EXPORTS / f"{name}.onnx"))
    inputs, tokens = inputs_for(name, PROMPTS[0]), []
    while len(tokens) < 12:
        outputs = dict(zip(evaluator.output_names, evaluator.run(None, inputs)))
        tokens.append(int(outputs["logits"][0, -1].argmax()))
        inputs = inputs_for(name, PROMPTS[0] + tokens)
        inputs |= {key: inputs[key][:, -1:] for key in ("input_ids", "position_ids") if key in inputs}
        inputs |= {key: outputs[key.replace("past_key_values", "present")] for key in pasts_in(inputs)}
    assert generate(tilefuse, PROMPTS[:1], 12, file=EXPORTS / f"{name}.onnx") == [tokens]


@pytest.mark.parametrize("name", FLOATS + QUANTIZED)
def test_tokens_are_those_of_the_reference_run(tilefuse, page, unpaged, name):
    page(name, "--activations", "float")
    # The long prompt fills the tables of positions that these two have.
    prompts = [PROMPTS[0], PROMPTS[3]] if name in ("gpt2", "llama_genai_int4") else PROMPTS[:2]
    results = generate(tilefuse, prompts, COUNT)
    assert_greedy(functools.partial(unpaged, name, ["--reference"]), prompts, results, COUNT, tolerance=1e-5)
    for ranks in 2, 5:
        page(name, "--activations", "float", "--tensor-parallel", ranks)
        assert generate(tilefuse, prompts, COUNT, "--speculate", 2) == results


@pytest.mark.parametrize("name", FLOATS + QUANTIZED)
def test_tokens_are_the_same_alone_with_drafts_and_in_any_pool(tilefuse, page, name):
    page(name)
    alone = [generate(tilefuse, [prompt], COUNT)[0] for prompt in PROMPTS]
    for flags in (
        "",
        "--speculate 4",
        "--kv-block-size 1 --kv-blocks 128 --speculate 2",
        "--kv-block-size 3 --prompt-chunk 7",
        "--kv-block-size 32 --kv-blocks 4 --threads 3",
        "--kv-block-size 48 --prompt-chunk 1",
    ):
        assert generate(tilefuse, PROMPTS, COUNT, *flags.split()) == alone, flags


@pytest.mark.parametrize(
    ("name", "flags", "tolerance"),
    [
        ("llama", "--quantize int4", 1e-5),
        ("gpt2", "--quantize mxfp4", 1e-5),
        ("gemma2", "--quantize int8", 1e-4),
        ("llama", "--quantize fp8 --tensor-parallel 2", 1e-5),
        # The last bits of attention decide which way some activations are rounded.
        ("gpt2", "--quantize int8 --activations int8", 0.01),
        ("llama", "--quantize int4 --activations int8 --tensor-parallel 2", 0.01),
    ],
)
def test_quantized_it_matches_the_unpaged_plan(tilefuse, tmp_path, page, unpaged, name, flags, tolerance):
    page(name, *flags.split())
    logits_of, prompts = functools.partial(unpaged, name, flags.split()), PROMPTS[:2]
    actual = Step(tilefuse, tmp_path, PROMPTS[3:]).run()
    np.testing.assert_allclose(actual, logits_of(PROMPTS[3]), rtol=0, atol=tolerance)
    results = generate(tilefuse, prompts, COUNT)
    assert_greedy(logits_of, prompts, results, COUNT, tolerance)
    drafting = [*flags.split(), "--speculate", 3, "--prompt-chunk", 2]
    assert generate(tilefuse, prompts, COUNT, *drafting, file=EXPORTS / f"{name}.onnx") == results


@pytest.mark.parametrize(("name", "context"), [("gpt2", 128), ("llama_genai_int4", 128), ("llama", 131072)])
def test_a_table_of_positions_limits_the_context(tilefuse, name, context):
    flags = [*prompt_flags([[1]]), "--max-new-tokens", context, "--kv-blocks", 10000]
    assert str(context) in tilefuse("generate", EXPORTS / f"{name}.onnx", *flags, status=1).stderr


@pytest.mark.parametrize("name", FLOATS + QUANTIZED)
def test_nothing_is_left_of_the_mask_or_of_copying_the_cache(tilefuse, page, name):
    page(name)
    steps = json.loads(tilefuse("inspect", "model.plan", "--json", "--verify").stdout)["steps"]
    ops = [step["op"] for step in steps]
    assert ops.count("PagedAttention") == 2
    assert "Attention" not in ops
    assert not {"Concat", "Copy"} & set(ops[ops.index("PagedAttention") :])


@pytest.mark.parametrize("name", ["llama", "llama_dynamo", "llama_genai_int4"])
def test_a_layer_with_int8_activations_is_five_steps(tilefuse, page, name):
    page(name, "--activations", "int8", *(["--quantize", "int8"] if name in FLOATS else []))
    ops = [step["op"] for step in json.loads(tilefuse("inspect", "model.plan", "--json").stdout)["steps"]]
    assert ops[ops.index("PagedAttention") :][:6] == ["PagedAttention", *["MatMul"] * 4, "PagedAttention"]
