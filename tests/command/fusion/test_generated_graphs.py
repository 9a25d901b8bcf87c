"""Random graphs around each fusion, against ONNX's evaluator. See tests/differential."""

from collections import Counter

import pytest

from tests.differential.patterns import generate
from tests.differential.trial import shrunk, verdicts_on

COUNT, BATCH = 300, 10


@pytest.mark.parametrize("first", range(0, COUNT, BATCH))
def test_no_fusion_changes_an_answer(command, tmp_path, first):
    assert verdicts_on(range(first, first + BATCH), command, tmp_path) == []


def test_each_fusion_has_both_its_pattern_and_near_misses():
    seen = Counter(
        (one.sign.partition("_")[0], one.holds)
        for seed in range(COUNT)
        for one in generate(seed).expectations
    )
    for sign in ("MatMul", "Conv", "gelu(", "silu(", "Normalize", "Attention", "Rotary", "MatMulAllReduce"):
        assert min(seen[sign, True], seen[sign, False]) >= 3, sign


def test_a_failure_shrinks_to_its_cause():
    def has_softmax(case):
        return any(node.op_type == "Softmax" for node in case.model.graph.node)

    case = max(filter(has_softmax, map(generate, range(30))), key=lambda case: len(case.model.graph.node))
    assert len(case.model.graph.node) > 10
    assert [node.op_type for node in shrunk(case, has_softmax).model.graph.node] == ["Softmax"]
