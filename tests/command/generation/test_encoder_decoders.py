"""Tiny exports of T5 and whisper through the command, against transformers' tokens and log-probabilities."""

import shutil

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.command.paging import UNPAGED, logprobs_in, scored, tokens_in
from tests.command.seq2seq import COUNT, DECODER, ENCODER, EXPORTS, recorded


def cached_branch(model):
    [merging] = [node for node in model.graph.node if node.op_type == "If"]
    return helper.get_node_attr_value(merging, "then_branch")


@pytest.fixture
def page(tilefuse):
    """Gives what the compiler says."""
    return lambda model, *flags, **options: (
        tilefuse("compile", model, "-o", "model.plan", "--paged-kv", *flags, **options).stderr
    )


@pytest.fixture
def check(tilefuse, tmp_path):
    def generate(request, *flags, inputs=None, copies=1, tolerance=1e-4):
        np.savez(tmp_path / "inputs.npz", **(inputs or request.inputs))
        report = scored(tilefuse, [request.prompt] * copies, COUNT, "-i", "inputs.npz", *flags)
        assert tokens_in(report) == [request.tokens] * copies
        np.testing.assert_allclose(logprobs_in(report), [request.logprobs] * copies, rtol=0, atol=tolerance)
        return report

    return generate


@pytest.mark.parametrize(
    ("name", "flags"),
    [("t5", "--tensor-parallel 2"), ("whisper", "--tensor-parallel 2"), ("whisper", "--no-fuse")],
)
def test_tokens_are_those_of_transformers(page, check, name, flags):
    assert UNPAGED not in page(EXPORTS / name / DECODER, *flags.split())
    for request in recorded(name):
        alone = check(request)
    flags = ["--prompt-chunk", 3, "--speculate", 3, "--kv-block-size", 3, "--kv-blocks", 20]
    squeezed = check(request, *flags, copies=3)
    assert logprobs_in(squeezed) == logprobs_in(alone) * 3
    assert squeezed["preemptions"] > 0


def test_a_float16_cache(page, check):
    page(EXPORTS / "whisper" / DECODER, "--kv-type", "f16")
    check(recorded("whisper")[1], tolerance=0.02)


def test_without_its_encoder_it_takes_the_hidden_states(tmp_path, page, check):
    request = recorded("whisper")[0]
    page(shutil.copy(EXPORTS / "whisper" / DECODER, tmp_path))
    check(request, inputs={"encoder_hidden_states": request.hidden_states})
    page(DECODER, "--encoder", EXPORTS / "whisper" / ENCODER)
    check(request)


def test_a_cross_attention_that_masks_is_not_paged(tmp_path, page, check):
    """The mask hides the encoder's positions from 30 on, so a short input still gives the same tokens."""
    model = onnx.load(EXPORTS / "t5" / DECODER)
    graph = cached_branch(model)
    place = [place for place, node in enumerate(graph.node) if node.op_type == "Softmax"][-1]
    masking = onnx.parser.parse_graph("""masking () => () {
        mask_shape = Shape(encoder_attention_mask)  length = Gather(mask_shape, second_axis)
        first_key = Constant<value_int = 0>()  keys = Range(first_key, length, second_axis)
        is_near = Less(keys, limit)  near_scores = Where(is_near, scores, lowest) }""").node
    masking[-1].input[1], graph.node[place].input[0] = graph.node[place].input[0], "near_scores"
    for node in reversed(masking):
        graph.node.insert(place, node)
    constants = {"second_axis": np.int64(1), "limit": np.int64(30), "lowest": np.float32(-1e30)}
    graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    onnx.save(model, tmp_path / DECODER)

    reason = page(DECODER, "--encoder", EXPORTS / "t5" / ENCODER)
    assert UNPAGED in reason and "all of its encoder's positions" in reason
    check(recorded("t5")[3], copies=2)


def test_half_of_a_merged_decoder_is_refused(tmp_path, page):
    """As decoder_with_past_model.onnx, it reads keys and values of an encoder that nothing computes."""
    model = onnx.load(EXPORTS / "whisper" / DECODER)
    whole, half = model.graph, cached_branch(model)
    half.input.extend(one for one in whole.input if one.name.startswith(("input_ids", "past", "cache")))
    half.initializer.extend(whole.initializer)
    onnx.save(
        helper.make_model(half, opset_imports=model.opset_import, ir_version=model.ir_version),
        tmp_path / "half.onnx",
    )
    assert "merged" in page("half.onnx", status=1)


def test_a_decoder_alone_takes_no_encoder(page):
    assert "takes no encoder" in page(EXPORTS / "llama.onnx", "--encoder", EXPORTS / "t5" / ENCODER, status=1)


def test_a_request_needs_the_encoders_inputs(tilefuse, page):
    page(EXPORTS / "whisper" / DECODER)
    assert "input_features" in tilefuse("generate", "model.plan", "--prompt", 1, status=1).stderr
