"""Models of one node of ai.onnx.ml, and random trees for them."""

import itertools

import numpy as np
from onnx import helper, numpy_helper

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
# Few, so that features often equal thresholds.
VALUES = np.float32([-np.inf, -2, -1, -0.5, -0.0, 0, 1e-45, 0.1, 1, 3, np.inf, np.nan])


def ml_model(op, inputs, version=3, **attributes):
    """The first axis of each matrix is a symbol. An attribute that is an array becomes a tensor."""
    domain = "com.microsoft" if op == "CDist" else "ai.onnx.ml"
    tensors = {key: numpy_helper.from_array(a) for key, a in attributes.items() if isinstance(a, np.ndarray)}
    outputs = ["label", "y"] if op.endswith("Classifier") else ["y"]
    node = helper.make_node(op, inputs, outputs, domain=domain, **attributes | tensors)
    declared = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [None, x.shape[1]] if x.ndim == 2 else x.shape
        )
        for name, x in inputs.items()
    ]
    graph = helper.make_graph([node], "model", declared, map(helper.make_empty_tensor_value_info, outputs))
    opsets = {"": 21, "ai.onnx.ml": version, "com.microsoft": 1}
    return helper.make_model(
        graph, ir_version=10, opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()]
    )


def random_trees(random, prefix, count, features, weights_of, depth=5):
    """The attributes of a classifier or a regressor. `weights_of()` gives a leaf's (target, weight) pairs."""
    nodes, weights = [], []

    def grow(tree, name, levels):
        if levels == 0 or random.random() < 0.15:
            nodes.append((tree, name, "LEAF", 0, 0.0, 0, 0, 0))
            weights.extend((tree, name, int(target), float(weight)) for target, weight in weights_of())
            return
        test = (str(random.choice(MODES)), int(random.integers(features)), float(random.choice(VALUES)))
        children = next(names), next(names)
        nodes.append((tree, name, *test, *children, int(random.integers(2))))
        for child in random.permutation(children):
            grow(tree, int(child), levels - 1)

    for tree in range(count):
        names = itertools.count(1)
        grow(tree, 0, depth)
    of_nodes = "treeids nodeids modes featureids values truenodeids falsenodeids missing_value_tracks_true"
    keys = [f"nodes_{name}" for name in of_nodes.split()]
    keys += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(keys, map(list, [*zip(*nodes), *zip(*weights)]), strict=True))
