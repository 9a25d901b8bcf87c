"""ONNX's own tests of single operators: each passes or is refused by name, and none is wrong."""

import re
import shutil
from pathlib import Path

import onnx
import pytest

NODE_TESTS = Path(onnx.__file__).parent / "backend" / "test" / "data" / "node"
OPERATOR_DOCS = Path(__file__).parents[2] / "docs" / "operators.md"

# ONNX's tests pass shapes and axes as inputs, where real models have constants. By operator, the first
# input that is made a constant here; all those after it are too.
FIRST_CONSTANT = {"ConstantOfShape": 0, "Range": 0, "Dropout": 1, "CumSum": 1, "Expand": 1, "Reshape": 1}
FIRST_CONSTANT |= dict.fromkeys(["Slice", "Split", "Squeeze", "Tile", "Unsqueeze"], 1)


def with_constant_shapes(source, model, first, target):
    shutil.copytree(source, target)
    for position in reversed(range(first, len(model.graph.input))):
        path = target / "test_data_set_0" / f"input_{position}.pb"
        model.graph.initializer.append(onnx.load_tensor(path))
        model.graph.initializer[-1].name = model.graph.input.pop(position).name
        path.unlink()
    onnx.save(model, target / "model.onnx")
    return target


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """The operators that each folder uses."""
    scratch = tmp_path_factory.mktemp("node_tests")
    operators = {}
    for folder in sorted(NODE_TESTS.iterdir()):
        model = onnx.load(folder / "model.onnx")
        names = [node.op_type for node in model.graph.node]
        first = 1 if names[0].startswith("Reduce") else FIRST_CONSTANT.get(names[0])
        is_edited = len(names) == 1 and first is not None
        path = with_constant_shapes(folder, model, first, scratch / folder.name) if is_edited else folder
        operators[str(path)] = set(names)
    return operators


@pytest.mark.parametrize("flags", [[], ["--no-fuse"]])
def test_none_is_wrong_and_every_documented_operator_passes_one(tilefuse, cases, flags):
    report = tilefuse("check", *cases, *flags, status=1).stdout
    assert re.findall(r"^FAIL .*", report, re.MULTILINE) == []

    passed = set().union(*(cases[folder] for folder in re.findall(r"^PASS (.*)", report, re.MULTILINE)))
    table = "\n".join(re.findall(r"^\|.*", OPERATOR_DOCS.read_text(), re.MULTILINE))
    assert passed == set(re.findall(r"`(\w+)`", table))
