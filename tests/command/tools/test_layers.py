"""The lint rule on which folder may include which."""

from tools.lint import forbidden_includes


def test_includes_go_only_downwards():
    paths = ['"ir/graph/graph.h"', '"runtime/plan.h"', "<onnx/onnx_pb.h>", '"support/text.h"']
    source = "\n".join(f"#include {path}" for path in paths)
    assert forbidden_includes("passes/cleanup/simplify.cc", source) == ["runtime/plan.h", "onnx/onnx_pb.h"]
    assert forbidden_includes("frontend/importer.cc", source) == ["runtime/plan.h"]
    assert len(forbidden_includes("include/tilefuse/plan.h", source)) == 4
