"""Random nodes of ai.onnx.ml, against the runtime whose conventions they follow."""

import numpy as np
import pytest
import tilefuse

from tests.command.ml_nodes import VALUES, ml_model, random_trees
from tests.command.operators import assert_close
from tests.real.peer import open_peer

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
ROWS = 43  # Whole groups of walks, and a rest.


def assert_matches_peer(op, x, tolerance=1e-5, **attributes):
    inputs = x if isinstance(x, dict) else {"x": x}
    model = ml_model(op, inputs, **attributes).SerializeToString()
    actual = tilefuse.InferenceSession(model).run(None, inputs)
    assert_close(actual, open_peer(model).run(None, inputs), tolerance)


def tolerance_of(transform):
    """Near a half, the formula of PROBIT takes the root of a rounding error."""
    return 1e-3 if transform == "PROBIT" else 1e-5


def floats(random, count, low=-1, high=1):
    return random.uniform(low, high, count).tolist()


def features(random, dtype="float32", width=4):
    return (3 * random.standard_normal((ROWS, width))).astype(dtype)


def tree_features(random, dtype="float32"):
    return random.choice(VALUES if "float" in dtype else np.arange(-3, 4), (ROWS, 4)).astype(dtype)


def some_targets(random, targets, least=1, low=-1, high=1):
    def weights_of():
        chosen = random.permutation(targets)[: random.integers(least, targets + 1)]
        return zip(chosen, random.uniform(low, high, targets))

    return weights_of


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize(("targets", "count"), [(1, 19), (5, 2), (3, 19)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_tree_regressor(random, aggregate, targets, count, dtype):
    trees = random_trees(random, "target", count, 4, some_targets(random, targets))
    trees |= {"n_targets": targets, "aggregate_function": aggregate}
    if count > 2:  # ONNX Runtime drops the base value of a target for which no leaf has a weight.
        trees["base_values"] = floats(random, targets)
    assert_matches_peer("TreeEnsembleRegressor", tree_features(random, dtype), **trees)


def test_trees_in_double_precision(random):
    trees = random_trees(random, "target", 9, 4, some_targets(random, 2))
    for name in ("nodes_values", "target_weights"):
        trees[f"{name}_as_tensor"] = np.float64(trees.pop(name)) * (1 + 1e-12)
    x = tree_features(random, "float64") * (1 + random.integers(3, size=(ROWS, 4)) * 1e-12)
    assert_matches_peer("TreeEnsembleRegressor", x, n_targets=2, base_values_as_tensor=np.ones(2), **trees)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("has_base", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
def test_tree_classifier(random, transform, has_base, dtype):
    weights_of = some_targets(random, 4, 1, *(0.05, 0.3) if transform == "PROBIT" else (-1, 0.2))
    trees = random_trees(random, "class", 2, 4, weights_of)
    trees |= {"classlabels_int64s": [9, -4, 0, 2**40], "post_transform": transform}
    trees |= {"base_values": floats(random, 4, 0, 0.3) if has_base else None}
    x = tree_features(random, dtype)
    assert_matches_peer("TreeEnsembleClassifier", x, tolerance_of(transform), **trees)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
@pytest.mark.parametrize("least_weight", [0, -0.3])
@pytest.mark.parametrize(
    ("classes", "base"), [([0], None), ([0], [0.1]), ([1], None), ([0, 1], None), ([0, 1], [0.1])]
)
@pytest.mark.parametrize("labels", [{"classlabels_int64s": [7, 5]}, {"classlabels_strings": ["no", "yes"]}])
def test_binary_tree_classifier(random, transform, least_weight, classes, base, labels):
    trees = random_trees(random, "class", 3, 4, lambda: zip(classes, floats(random, 2, least_weight, 0.33)))
    trees |= {"post_transform": transform, "base_values": base, **labels}
    assert_matches_peer("TreeEnsembleClassifier", tree_features(random), **trees)


# ONNX Runtime swaps the transforms 1 and 2, and drops a feature's fraction before it looks in some sets.
@pytest.mark.parametrize(("aggregate", "transform"), [(0, 0), (1, 0), (2, 0), (3, 3)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_tree_ensemble(random, aggregate, transform, dtype):
    trees, size = 11, 7  # Each is full, with three levels of branches.
    place, start = np.tile(np.arange(size), trees), np.repeat(np.arange(trees), size)
    is_last = place >= size // 2
    true_ids = np.where(is_last, start * (size + 1) - size, start * size) + 2 * place + 1
    modes = random.integers(7, size=trees * size, dtype=np.uint8)
    sets = [
        [*random.permutation([-2, -1, 0, 1, 3, 70])[: random.integers(1, 6)], np.nan]
        for _ in modes[modes == 6]
    ]
    assert_matches_peer(
        "TreeEnsemble",
        np.floor(tree_features(random, dtype)),
        version=5,
        n_targets=3,
        aggregate_function=aggregate,
        post_transform=transform,
        tree_roots=list(range(0, trees * size, size)),
        nodes_modes=modes,
        nodes_featureids=random.integers(4, size=trees * size).tolist(),
        nodes_splits=random.choice(VALUES, trees * size).astype(dtype),
        nodes_missing_value_tracks_true=random.integers(2, size=trees * size).tolist(),
        nodes_truenodeids=true_ids.tolist(),
        nodes_falsenodeids=(true_ids + 1).tolist(),
        nodes_trueleafs=is_last.astype(int).tolist(),
        nodes_falseleafs=is_last.astype(int).tolist(),
        membership_values=np.concatenate(sets).astype(dtype),
        leaf_targetids=random.integers(3, size=trees * (size + 1)).tolist(),
        leaf_weights=random.uniform(-1, 1, trees * (size + 1)).astype(dtype),
    )


@pytest.mark.parametrize(
    ("count", "transform"), [(1, "NONE"), (1, "LOGISTIC"), (2, "NONE"), *((5, t) for t in TRANSFORMS)]
)
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_linear_classifier(random, count, transform, dtype):
    model = {"coefficients": floats(random, 4 * count), "intercepts": floats(random, count)}
    model |= {"classlabels_ints": [7, 5, 3, 1, 9][: max(count, 2)], "post_transform": transform}
    assert_matches_peer("LinearClassifier", features(random, dtype), tolerance_of(transform), **model)


@pytest.mark.parametrize(
    ("count", "transform"), [(1, "NONE"), (1, "PROBIT"), (3, "SOFTMAX"), (3, "LOGISTIC")]
)
@pytest.mark.parametrize("has_intercepts", [False, True])
def test_linear_regressor(random, count, transform, has_intercepts):
    model = {"coefficients": floats(random, 4 * count, 0, 0.1), "targets": count, "post_transform": transform}
    model |= {"intercepts": floats(random, count) if has_intercepts else None}
    assert_matches_peer("LinearRegressor", features(random), tolerance_of(transform), **model)


def support_vectors(random, kernel, count):
    parameters = {"kernel_type": kernel, "kernel_params": [0.1, 0.5, 3.0]}
    return {"support_vectors": floats(random, 4 * count), **parameters}


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("one_class", [0, 1])
def test_svm_regressor(random, kernel, one_class):
    model = {"n_supports": 9, "coefficients": floats(random, 9), "rho": [0.1], "one_class": one_class}
    assert_matches_peer("SVMRegressor", features(random), **model, **support_vectors(random, kernel, 9))


def test_a_narrow_kernel_on_features_that_are_spread_widely(random):
    vectors = np.float32(1000 * random.standard_normal((ROWS, 4)))
    model = {"n_supports": ROWS, "coefficients": floats(random, ROWS), "rho": [0.0], "kernel_type": "RBF"}
    model |= {"kernel_params": [0.05, 0.0, 0.0], "support_vectors": vectors.ravel().tolist()}
    assert_matches_peer("SVMRegressor", vectors + features(random), **model)


@pytest.mark.parametrize("vectors_per_class", [[3, 4], [2, 3, 1], [2, 0, 3, 1, 4]], ids=len)
@pytest.mark.parametrize("has_probabilities", [False, True])
@pytest.mark.parametrize(
    ("kernel", "transform"), [("LINEAR", "NONE"), ("POLY", "LOGISTIC"), ("RBF", "NONE"), ("SIGMOID", "NONE")]
)
def test_svm_classifier(random, vectors_per_class, has_probabilities, kernel, transform):
    classes, vectors = len(vectors_per_class), sum(vectors_per_class)
    pairs = classes * (classes - 1) // 2
    model = {"vectors_per_class": vectors_per_class, "coefficients": floats(random, (classes - 1) * vectors)}
    model |= {"rho": floats(random, pairs), "classlabels_ints": [7, 5, 3, 1, 9][:classes]}
    model |= {"post_transform": transform, **support_vectors(random, kernel, vectors)}
    if has_probabilities:
        model |= {"prob_a": floats(random, pairs), "prob_b": floats(random, pairs)}
    assert_matches_peer("SVMClassifier", features(random), **model)


@pytest.mark.parametrize(("classes", "least"), [(2, -1), (2, 0), (3, -1)])
def test_svms_without_support_vectors(random, classes, least):
    model = {"rho": [0.2], "kernel_params": [0.0, 0.0, 0.0]}
    assert_matches_peer("SVMRegressor", features(random), coefficients=floats(random, 4), **model)
    model |= {"coefficients": floats(random, 4 * classes, least), "classlabels_ints": [7, 5, 3][:classes]}
    assert_matches_peer("SVMClassifier", features(random), **model)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_distances(random, metric, dtype):
    assert_matches_peer(
        "CDist", {"a": features(random, dtype), "b": features(random, dtype)[:7]}, metric=metric
    )


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
@pytest.mark.parametrize("rows", [slice(None), 0], ids=["matrix", "vector"])
def test_preprocessing(random, dtype, rows):
    x = features(random, dtype)
    x[3] = 0
    x = x[rows]
    for count in (1, 4):
        assert_matches_peer("Scaler", x, offset=floats(random, count), scale=floats(random, count))
    for norm in ("MAX", "L1", "L2"):
        assert_matches_peer("Normalizer", x, norm=norm)
    assert_matches_peer("ArrayFeatureExtractor", {"x": x, "i": random.integers(4, size=(2, 3))})
    assert_matches_peer("FeatureVectorizer", {"a": x, "b": 2 * x, "c": -x}, inputdimensions=[3, 6, 4])


@pytest.mark.parametrize("count", [1, 4])
def test_imputer_and_binarizer(random, count):
    x = tree_features(random)
    for missing in (np.nan, 0.0):
        assert_matches_peer(
            "Imputer", x, imputed_value_floats=floats(random, count), replaced_value_float=missing
        )
    integers = {"imputed_value_int64s": [2**60 + 1, 5, 6, 7][:count], "replaced_value_int64": -1}
    assert_matches_peer("Imputer", tree_features(random, "int64"), **integers)
    assert_matches_peer("Binarizer", np.nan_to_num(x), threshold=0.1)


KEYS = {
    "int64s": np.int64([5, -3, 2**24 + 1, 2**24, 2**60, 2**60 + 1, -(2**63), 2**63 - 1, 5, 0, 2**60 + 2]),
    "floats": np.float32([0.5, np.nan, -np.inf, 0, 1e-45, 0.5, 3, -0.0, np.inf]),
    "strings": np.array(["b", "", "ä", "b", "a", "c", "d"], object),
}


@pytest.mark.parametrize("keys", KEYS)
@pytest.mark.parametrize("values", KEYS)
@pytest.mark.parametrize("count", [2, 4, -2])
def test_label_encoder(random, keys, values, count):
    table = {f"keys_{keys}": KEYS[keys][:count].tolist()}
    table[f"values_{values}"] = random.choice(KEYS[values], len(KEYS[keys][:count])).tolist()
    if count == 4:
        table[f"default_{values[:-1]}"] = KEYS[values].tolist()[4]
    assert_matches_peer("LabelEncoder", random.choice(KEYS[keys], (ROWS, 2)), version=4, **table)


def test_label_encoder_with_tensors(random):
    table = {"keys_tensor": 1 + 1e-12 * np.arange(999), "values_tensor": random.random(999)}
    x = 1 + 1e-12 * random.integers(-99, 1100, ROWS)
    assert_matches_peer("LabelEncoder", x, version=4, default_tensor=np.float64([7]), **table)


@pytest.mark.parametrize("x", [KEYS["strings"], np.arange(-2, 7)], ids=["strings", "integers"])
@pytest.mark.parametrize("defaults", [{}, {"default_int64": 9, "default_string": "none"}], ids=len)
def test_mappings_in_both_directions(x, defaults):
    strings = KEYS["strings"][:5].tolist()
    assert_matches_peer("LabelEncoder", x, version=1, classes_strings=strings, **defaults)
    assert_matches_peer("CategoryMapper", x, cats_strings=strings, cats_int64s=[4, 1, 4, 0, -2], **defaults)


def test_one_hot_encoder(random):
    for dtype in ("int64", "float32", "float64"):
        assert_matches_peer("OneHotEncoder", features(random, dtype), cats_int64s=[2, -1, 0, 2, 4])
    assert_matches_peer("OneHotEncoder", KEYS["strings"], cats_strings=["a", "b", "z"])
    assert_matches_peer("OneHotEncoder", np.int64([4, 2]), cats_int64s=[2, 4], zeros=0)


@pytest.mark.parametrize(
    "labels", [{"classlabels_int64s": [7, -5, 2**40, 0]}, {"classlabels_strings": [*"abcä"]}]
)
def test_zip_map(random, labels):
    inputs = {"x": features(random)}
    model = ml_model("ZipMap", inputs, **labels).SerializeToString()
    assert tilefuse.InferenceSession(model).run(None, inputs) == open_peer(model).run(None, inputs)


def test_extracting_strings():
    assert_matches_peer("ArrayFeatureExtractor", {"x": KEYS["strings"], "i": np.int64([2, 0, 2])})
