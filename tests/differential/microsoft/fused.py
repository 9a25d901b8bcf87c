"""Generators of the fused operators."""

from tests.differential.microsoft.draw import Fed, batch_of, generates


def window(d, axes, has_dilations=True):
    """Attributes that suit images of at least 5 positions an axis."""
    attributes = {"kernel_shape": [d.size(2, 3) for _ in range(axes)]}
    attributes["strides"] = d.maybe([d.size(1, 2) for _ in range(axes)])
    if d.chance(0.3):
        return attributes | {"auto_pad": d.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
    attributes["pads"] = d.maybe([d.size(0, 1) for _ in range(2 * axes)])
    return attributes | {"dilations": d.maybe([d.size(1, 2) for _ in range(axes)], 0.5 * has_dilations)}


def convolution(d):
    """The attributes, and the shapes of the input and the weight."""
    axes, groups, depth = d.size(1, 3), d.size(1, 2), d.size()
    attributes = window(d, axes) | {"group": groups}
    image = [d.size(1, 2), groups * depth, *(d.size(5, 8) for _ in range(axes))]
    return attributes, image, [groups * d.size(), depth, *attributes["kernel_shape"]]


@generates("FusedConv")
def fused_conv(d):
    attributes, image, weight = convolution(d)
    activation, parameters = d.pick(
        *[(name, None) for name in (None, "Relu", "Tanh", "Sigmoid")],
        ("LeakyRelu", [0.3]),
        ("Clip", [-0.5, 1.5]),
        ("HardSigmoid", [0.3, 0.4]),
    )
    residual = None
    if d.chance():
        attributes = {"auto_pad": "SAME_UPPER", "group": attributes["group"]}
        residual = batch_of(d.normal(image[0], weight[0], *image[2:]))
    operands = [
        batch_of(d.normal(*image)),
        d.normal(*weight, scale=0.3),
        d.maybe(d.normal(weight[0])),
        residual,
    ]
    return d.trial(operands, attributes | {"activation": activation, "activation_params": parameters})


def matrix_shapes(d):
    """The attributes that transpose, the shapes of both operands, and that of the product."""
    rows, depth, columns, flip_a, flip_b = d.size(), d.size(1, 40), d.size(1, 20), d.size(0, 1), d.size(0, 1)
    a, b = [rows, depth][:: 1 - 2 * flip_a], [depth, columns][:: 1 - 2 * flip_b]
    return {"transA": flip_a, "transB": flip_b, "alpha": d.maybe(0.4)}, a, b, [rows, columns]


@generates("FusedGemm")
def fused_gemm(d):
    attributes, a, b, y = matrix_shapes(d)
    activation, parameters = d.pick(
        *[(name, {}) for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")],
        *[(name, {"alpha": 0.3}) for name in ("Elu", "LeakyRelu", "ThresholdedRelu")],
        ("HardSigmoid", {"alpha": 0.3, "beta": 0.4}),
        ("Selu", {"alpha": 1.5, "gamma": 0.7}),
    )
    attributes |= {f"activation_{name}": value for name, value in parameters.items()}
    operands = [Fed(d.normal(*a)), d.normal(*b, scale=0.3), d.maybe(d.normal(*y[d.size(0, 2) :]))]
    return d.trial(operands, attributes | {"activation": activation, "beta": d.maybe(2.0)})


@generates("FusedMatMul", "TransposeMatMul")
def fused_matmul(d):
    attributes, *matrices, _ = matrix_shapes(d)
    batch, operands = d.shape(0, 2), []
    for letter, (first, second) in zip("AB", matrices):
        is_moved = batch and d.operator == "FusedMatMul" and d.chance()
        attributes[f"transBatch{letter}"] = 1 if is_moved else None
        operands.append(Fed(d.normal(*([first, *batch] if is_moved else [*batch, first]), second)))
    return d.trial(operands, attributes)


@generates("GatedAdd")
def gated_add(d):
    shape = d.shape(2)
    return d.trial([batch_of(d.normal(*one)) for one in (shape, shape, [*shape[:-1], 1])])


@generates("GatedRMSNorm")
def gated_rms_norm(d):
    width = d.size(2, 20)
    x, gate = map(batch_of, d.normal(2, *d.shape(1, 2), d.size() * width))
    attributes = {"activation": d.pick(None, "silu", "swish", "sigmoid"), "epsilon": d.maybe(0.1)}
    return d.trial([x, d.normal(width), gate], attributes)
