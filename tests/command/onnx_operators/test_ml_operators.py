"""The domain ai.onnx.ml: worked values, refusals, and the kernel for trees."""

import ctypes
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.command.ml_nodes import VALUES, ml_model, random_trees
from tests.command.model import assert_same_bits
from tests.command.operators import assert_close

NAN = np.nan
COLUMN = np.float32([[-1], [0], [1], [NAN]])
STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_featureids": [0, 0, 0],
    "nodes_values": [0.0, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
}
REGRESSOR = STUMP | {
    "n_targets": 1,
    "target_treeids": [0, 0],
    "target_nodeids": [1, 2],
    "target_ids": [0, 0],
    "target_weights": [1.0, 0.0],
}
CLASSIFIER = STUMP | {
    "classlabels_int64s": [5, 7],
    "class_treeids": [0, 0],
    "class_nodeids": [1, 2],
    "class_ids": [0, 0],
    "class_weights": [0.25, 0.75],
}
ENSEMBLE = {
    "version": 5,
    "n_targets": 1,
    "tree_roots": [0],
    "nodes_modes": np.uint8([6]),
    "nodes_featureids": [0],
    "nodes_splits": np.float32([0]),
    "nodes_truenodeids": [0],
    "nodes_trueleafs": [1],
    "nodes_falsenodeids": [1],
    "nodes_falseleafs": [1],
    "membership_values": np.float32([1, -1, 0.5, NAN]),
    "leaf_targetids": [0, 0],
    "leaf_weights": np.float32([1, 0]),
}
SVM = {
    "classlabels_ints": [5, 7],
    "vectors_per_class": [1, 1],
    "support_vectors": [1.0, -1.0],
    "coefficients": [1.0, -1.0],
    "rho": [0.5],
}
LINEAR = {"classlabels_ints": [5, 7], "coefficients": [2.0], "intercepts": [0.5]}


@pytest.fixture
def node(build, tmp_path):
    def make(op, x, **attributes):
        inputs = x if isinstance(x, dict) else {"x": x}
        proto = ml_model(op, inputs, **attributes)
        outputs = " ".join(proto.graph.node[0].output)
        model = build("", inputs, " ".join(inputs), outputs)
        onnx.save(proto, tmp_path / "model.onnx")
        return model

    return make


@pytest.mark.parametrize(
    ("mode", "is_true"),
    [
        ("LEQ", [1, 1, 0, 0]),
        ("LT", [1, 0, 0, 0]),
        ("GTE", [0, 1, 1, 0]),
        ("GT", [0, 0, 1, 0]),
        ("EQ", [0, 1, 0, 0]),
        ("NEQ", [1, 0, 1, 1]),
    ],
)
@pytest.mark.parametrize("tracks_true", [0, 1])
def test_each_branch_with_a_missing_value(node, mode, is_true, tracks_true):
    branch = {"nodes_modes": [f"BRANCH_{mode}", "LEAF", "LEAF"]}
    branch["nodes_missing_value_tracks_true"] = [tracks_true, 0, 0]
    y = node("TreeEnsembleRegressor", COLUMN, **REGRESSOR | branch).run()
    assert y.ravel().tolist() == [*is_true[:3], is_true[3] | tracks_true]


@pytest.mark.parametrize(("second_feature", "is_true"), [(0, [1, 0, 1, 1]), (1, [1, 1, 1, 0])])
def test_a_chain_of_equalities(node, second_feature, is_true):
    chain = {
        "nodes_treeids": [0] * 4,
        "nodes_nodeids": [0, 1, 2, 3],
        "nodes_modes": ["BRANCH_EQ", "LEAF", "LEAF", "BRANCH_EQ"],
        "nodes_featureids": [0, 0, 0, second_feature],
        "nodes_values": [1.0, 0.0, 0.0, -1.0],
        "nodes_missing_value_tracks_true": [0, 0, 0, 1],
        "nodes_truenodeids": [1, 0, 0, 1],
        "nodes_falsenodeids": [3, 0, 0, 2],
    }
    x = np.hstack([COLUMN, np.float32([[NAN], [-1], [0], [0]])])
    assert node("TreeEnsembleRegressor", x, **REGRESSOR | chain).run().ravel().tolist() == is_true


def sigmoid(x):
    return 1 / (1 + np.exp(-np.float32(x)))


@pytest.mark.parametrize(
    ("op", "attributes", "labels", "scores"),
    [
        ("TreeEnsembleClassifier", CLASSIFIER, [5, 7], [[0.75, 0.25], [0.25, 0.75]]),
        (
            "TreeEnsembleClassifier",
            CLASSIFIER | {"class_weights": [-1.0, 0.0], "base_values": [0.25], "post_transform": "LOGISTIC"},
            [5, 7],
            sigmoid([[0.75, -0.75], [-0.25, 0.25]]),
        ),
        (
            "TreeEnsembleClassifier",
            CLASSIFIER
            | {"classlabels_int64s": [5, 7, 9], "class_ids": [1, 2], "class_weights": [-1.0, -0.0]},
            [7, 9],
            [[0, -1, 0], [0, 0, 0]],
        ),
        ("LinearClassifier", LINEAR, [5, 7], [[2.5, -1.5], [-1.5, 2.5]]),
        ("SVMClassifier", SVM, [7, 5], [[1.5, -1.5], [-2.5, 2.5]]),
        ("SVMClassifier", SVM | {"prob_a": [0.0], "prob_b": [0.0]}, [7, 5], [[0.5, 0.5], [0.5, 0.5]]),
    ],
)
def test_classifiers(node, op, attributes, labels, scores):
    model = node(op, np.float32([[-1], [1]]), **attributes)
    assert_close(model.run(), [np.int64(labels), np.float32(scores)])
    assert [y.shape for y in model.run(x=np.zeros((0, 1), np.float32))] == [(0,), (0, len(scores[0]))]


@pytest.mark.parametrize(
    ("op", "x", "attributes", "y"),
    [
        ("TreeEnsemble", COLUMN, ENSEMBLE, [[1], [0], [1], [0]]),
        ("TreeEnsemble", COLUMN[:1], ENSEMBLE | {"n_targets": 2, "post_transform": 1}, sigmoid([[1, -1]])),
        ("TreeEnsemble", COLUMN[:1], ENSEMBLE | {"n_targets": 2, "post_transform": 2}, sigmoid([[1, 0]])),
        ("TreeEnsemble", np.float32([[0.5], [1.5]]), ENSEMBLE, [[1], [0]]),
        ("TreeEnsembleRegressor", np.int32([1, -1]), REGRESSOR | {"base_values": [3.0]}, [[3]]),
        (
            "TreeEnsembleRegressor",
            COLUMN[:1],
            REGRESSOR | {"n_targets": 2, "aggregate_function": "MIN", "base_values": [3.0, 5.0]},
            [[4, 5]],
        ),
        ("LinearRegressor", np.float32([1, 2]), {"coefficients": [3.0, 4.0], "intercepts": [0.5]}, [[11.5]]),
        (
            "SVMRegressor",
            np.float32([[1, 2]]),
            {"n_supports": 2, "support_vectors": [1.0, 1.0, 99.0, 99.0], "coefficients": [3.0, 1.0]}
            | {"rho": [1.0], "kernel_type": "RBF", "kernel_params": [0.5, 0.0, 0.0]},
            [[3 * np.exp(-0.5) + 1]],
        ),
        ("CDist", {"a": np.float32([[1, 1]]), "b": np.float32([[4, 5], [1, 1]])}, {}, [[25, 0]]),
        ("Scaler", np.int64([[1, 2]]), {"offset": [1.0, -1.0], "scale": [2.0]}, [[0, 6]]),
        ("Normalizer", np.float32([[3, -4], [0, 0]]), {"norm": "L2"}, [[0.6, -0.8], [0, 0]]),
        ("Binarizer", COLUMN, {}, [[0], [0], [1], [0]]),
        (
            "Imputer",
            COLUMN,
            {"replaced_value_float": NAN, "imputed_value_floats": [7.0]},
            [[-1], [0], [1], [7]],
        ),
        ("ArrayFeatureExtractor", {"x": np.float32([4, 5]), "i": np.int64([1, 1, 0])}, {}, [[5, 5, 4]]),
        (
            "FeatureVectorizer",
            {"a": np.int64([1, 2]), "b": COLUMN[:1]},
            {"inputdimensions": [1, 2]},
            [[1, -1, 0]],
        ),
        ("OneHotEncoder", np.float32([2.5, 3]), {"cats_int64s": [7, 2]}, [[0, 1], [0, 0]]),
        (
            "LabelEncoder",
            np.int64([2**60, 2**60 + 1, 2**60 + 2]),
            {"keys_int64s": [2**60 + 1, 2**60], "values_floats": [1.0, 2.0], "default_float": 3.0},
            [2, 1, 3],
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_worked_values(node, op, x, attributes, y):
    assert_close(node(op, x, **attributes).run(), np.float32(y))


@pytest.mark.parametrize(
    ("op", "attributes", "complaint"),
    [
        ("TreeEnsembleRegressor", REGRESSOR | {"nodes_truenodeids": [0, 0, 0]}, "a tree has a cycle"),
        ("TreeEnsembleRegressor", REGRESSOR | {"nodes_truenodeids": [9, 0, 0]}, "tree 0 has no node 9"),
        ("TreeEnsembleRegressor", REGRESSOR | {"nodes_nodeids": [0, 1, 1]}, "tree 0 has node 1 twice"),
        ("TreeEnsembleRegressor", REGRESSOR | {"nodes_featureids": [-1, 0, 0]}, "reads feature -1"),
        ("TreeEnsembleRegressor", REGRESSOR | {"nodes_featureids": [1, 0, 0]}, "fewer features than"),
        ("TreeEnsembleRegressor", REGRESSOR | {"nodes_modes": ["LEAF"]}, "nodes_modes has 1 entries, not 3"),
        ("TreeEnsembleRegressor", REGRESSOR | {"target_ids": [0, 1]}, "target 1 of 1"),
        ("TreeEnsembleRegressor", REGRESSOR | {"post_transform": "LOGISTIC"}, "of a single score"),
        (
            "TreeEnsembleRegressor",
            REGRESSOR | {"n_targets": 2**30, "target_nodeids": [1, 1], "target_ids": [0, 2**29]},
            "spread too thinly",
        ),
        ("TreeEnsembleClassifier", CLASSIFIER | {"base_values": [1.0, 2.0]}, "two base_values"),
        ("TreeEnsembleClassifier", CLASSIFIER | {"class_ids": [0, 1]}, "one may have no weight"),
        ("TreeEnsemble", ENSEMBLE | {"nodes_trueleafs": [0]}, "a tree has a cycle"),
        ("TreeEnsemble", ENSEMBLE | {"nodes_falsenodeids": [2]}, "refers to leaf 2, but has 2"),
        ("TreeEnsemble", ENSEMBLE | {"membership_values": np.float32([1, NAN, 2])}, "too many sets"),
        ("LinearClassifier", LINEAR | {"coefficients": [1.0, 2.0]}, "wrong number of features"),
        ("SVMClassifier", SVM | {"vectors_per_class": [3, -1]}, "cannot have -1 vectors"),
        ("SVMClassifier", SVM | {"prob_a": [1.0]}, "prob_b has 0 entries, not 1"),
        ("DictVectorizer", {"int64_vocabulary": [1]}, "it takes a map"),
        ("Scaler", {"offset": [1.0, 2.0], "scale": [1.0]}, "offset does not match the features"),
        ("LabelEncoder", {"keys_int64s": [1], "values_int64s": [1]}, "its keys are int64"),
        ("LabelEncoder", {"keys_floats": [1.0], "values_int64s": [1, 2]}, "1 keys and 2 values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(node, op, attributes, complaint):
    assert complaint in node(op, COLUMN, **attributes).refusal()


def test_an_unknown_category_or_feature_fails_the_run(node):
    assert "out of range" in node("OneHotEncoder", np.int64([3]), cats_int64s=[1, 2], zeros=0).refusal()
    assert "out of range" in node("ArrayFeatureExtractor", {"x": COLUMN, "i": np.int64([-1])}).refusal()


@pytest.mark.parametrize(("targets", "aggregate"), [(1, "SUM"), (3, "SUM"), (3, "MAX")])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_row_has_the_same_bits_however_it_is_walked(node, random, targets, aggregate, dtype):
    trees = random_trees(random, "target", 21, 4, lambda: enumerate(random.random(targets)), depth=7)
    x = random.choice(VALUES, (301, 4)).astype(dtype)
    model = node("TreeEnsembleRegressor", x, n_targets=targets, aggregate_function=aggregate, **trees)
    [step] = [step for step in model.inspect()["steps"] if step["op"] == "TreeEnsemble"]
    assert step["tuned"]
    y = model.run("--threads", 1)
    assert_close(y, model.run("--reference"))
    assert_same_bits(model.run("--threads", 3), y)
    assert_same_bits(model.run(x=x[:7]), y[:7])


def test_a_deep_chain_whose_nodes_are_shared(node):
    """Both branches of each node lead to the next, so there are 2 ** 50000 paths."""
    count = 50_000
    chain = {"nodes_modes": np.zeros(count, np.uint8), "nodes_splits": np.zeros(count, np.float32)}
    chain |= {"nodes_featureids": [0] * count, "membership_values": None}
    for leaf, side in enumerate(("true", "false")):
        chain[f"nodes_{side}nodeids"] = [*range(1, count), leaf]
        chain[f"nodes_{side}leafs"] = [0] * (count - 1) + [1]
    assert node("TreeEnsemble", COLUMN, **ENSEMBLE | chain).run().ravel().tolist() == [1, 1, 0, 0]


def with_weights(plan, start, weights):
    """The plan with other weights, and checksums to match. They must be less than one block."""
    xxh3 = ctypes.CDLL(Path(sys.prefix, "lib", "libxxhash.so.0")).XXH3_64bits
    xxh3.argtypes, xxh3.restype = [ctypes.c_char_p, ctypes.c_size_t], ctypes.c_uint64

    def checksum(content):
        return struct.pack("<Q", xxh3(content, len(content)))

    [length] = struct.unpack_from("<Q", plan, 24)
    rest = plan[56:start].replace(checksum(plan[start:]), checksum(weights))
    header = plan[:32] + checksum(rest[:length]) + checksum(weights)
    return header + checksum(header) + rest + weights


def test_no_altered_table_crashes_a_plan(node, command, tmp_path):
    model = node("TreeEnsembleRegressor", np.tile(COLUMN, (5, 1)), **REGRESSOR)
    model.compile()
    model.run_plan()
    plan = model.plan_bytes()
    start = -(-(56 + struct.unpack_from("<Q", plan, 24)[0]) // 64) * 64
    words = np.frombuffer(plan[start:], np.uint32)
    refusals = 0
    for position in np.flatnonzero(np.arange(len(words)) % 16 < 9):  # Each table starts a line of 16 words.
        altered = words.copy()
        altered[position] = 0x7FFFFFF0
        (tmp_path / "model.plan").write_bytes(with_weights(plan, start, altered.tobytes()))
        result = subprocess.run(
            [command, "run", "model.plan", "-i", "x=x.pb"],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            check=False,
        )
        assert result.returncode == 0 or (result.returncode == 1 and "is out of range" in result.stderr)
        refusals += result.returncode
    assert refusals == 9  # The column, root and depth, two words of the branch, and two for each leaf.
