"""The lint rule on which folder may include which."""

from tools.lint import forbidden_includes


def test_includes_go_only_downwards():
    paths = ['"ir/graph.h"', '"runtime/plan.h"', "<onnx/onnx_pb.h>", '"support/text.h"']
    source = "\n".join(f"#include {path}" for path in paths)
    assert forbidden_includes("passes/simplify.cc", source) == ["runtime/plan.h", "onnx/onnx_pb.h"]
    assert forbidden_includes("frontend/importer.cc", source) == ["runtime/plan.h"]
    assert len(forbidden_includes("include/tilefuse/plan.h", source)) == 4


@pytest.mark.parametrize("other_batch", [2, 6])
def test_heads_that_are_folded_into_the_batch_are_still_attention(build, random, other_batch):
    """As in BART, whisper and CLIP. It is not if the keys were folded from another shape."""
    shapes = {
        "q": (2, 3, 5, 8),
        "k": (other_batch, 6 // other_batch, 7, 8),
        "v": (2, 3, 7, 8),
        "mask": (2, 1, 5, 7),
    }
    tensors = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    targets = {"fold": [6, -1, 8], "by_head": [2, 3, 5, 7], "flat": [6, 5, 7], "unfold": [2, 3, 5, 8]}
    nodes = """fq = Reshape(q, fold)  fk = Reshape(k, fold)  fv = Reshape(v, fold)
        kt = Transpose<perm = [0, 2, 1]>(fk)  s = MatMul(fq, kt)  h = Reshape(s, by_head)  m = Add(h, mask)
        f = Reshape(m, flat)  p = Softmax(f)  o = MatMul(p, fv)  y = Reshape(o, unfold)"""
    model = build(nodes, tensors | {name: np.int64(shape) for name, shape in targets.items()}, "q k v mask")
    assert ([step["op"] for step in model.inspect()["steps"]] == ["Attention"]) == (other_batch == 2)
    [expected] = ReferenceEvaluator(model.proto).run(None, model.inputs)
    np.testing.assert_allclose(model.run_plan(), expected, atol=1e-5)
