"""The usual architectures for images. Each function builds on a network's input, and gives its output."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from bench.zoo.layers import Image, Network

CLASSES = 1000
# Expanded channels, output channels, window, stride, squeezed channels, activation.
Bottleneck = tuple[int, int, int, int, int, str]


def resnet(depths: tuple[int, ...], net: Network, *, bottleneck: bool = False, groups: int = 1) -> Image:
    x = net.pool(net.conv(net.x, 64, 7, 2), 3)
    for stage, depth in enumerate(depths):
        width = 64 << stage
        for block in range(depth):
            stride = 2 if stage > 0 and block == 0 else 1
            if bottleneck:
                inner = 2 * width if groups > 1 else width
                y = net.conv(
                    net.conv(net.conv(x, inner), inner, 3, stride, groups=groups), 4 * width, then=""
                )
            else:
                y = net.conv(net.conv(x, width, 3, stride), width, 3, then="")
            shortcut = x if y.channels == x.channels else net.conv(x, y.channels, 1, stride, "")
            x = net.apply("Relu", net.apply("Add", y, shortcut))
    return net.dense(net.features(x), CLASSES)


def inverted_residuals(
    net: Network, x: Image, blocks: list[Bottleneck], gate: str = "", dilation: int = 1
) -> Image:
    for expanded, channels, side, stride, squeezed, activation in blocks:
        y = x if expanded == x.channels else net.conv(x, expanded, then=activation)
        y = net.conv(y, expanded, side, stride if dilation == 1 else 1, activation, expanded, dilation)
        if squeezed:
            summary = net.conv(
                net.apply("GlobalAveragePool", y), squeezed, then="Silu" if activation == "Silu" else "Relu"
            )
            y = net.apply("Mul", y, net.conv(summary, expanded, then=gate))
        y = net.conv(y, channels, then="")
        x = net.apply("Add", x, y) if stride == 1 and channels == x.channels else y
    return x


def repeated(stages: list[tuple[int, int, int, int]], activation: str, *, squeezes: bool) -> list[Bottleneck]:
    """From each stage's channels, number of blocks, window and stride. All but the first expand six times."""
    blocks: list[Bottleneck] = []
    before = 32
    for channels, count, side, stride in stages:
        for block in range(count):
            blocks.append(
                (
                    before * (6 if blocks else 1),
                    channels,
                    side,
                    1 if block else stride,
                    before // 4 * squeezes,
                    activation,
                )
            )
            before = channels
    return blocks


def mobilenet_v2(net: Network) -> Image:
    stages = [
        (16, 1, 3, 1),
        (24, 2, 3, 2),
        (32, 3, 3, 2),
        (64, 4, 3, 2),
        (96, 3, 3, 1),
        (160, 3, 3, 2),
        (320, 1, 3, 1),
    ]
    x = inverted_residuals(net, net.conv(net.x, 32, 3, 2, "Relu6"), repeated(stages, "Relu6", squeezes=False))
    return net.dense(net.features(net.conv(x, 1280, then="Relu6")), CLASSES)


def efficientnet_b0(net: Network) -> Image:
    stages = [
        (16, 1, 3, 1),
        (24, 2, 3, 2),
        (40, 2, 5, 2),
        (80, 3, 3, 2),
        (112, 3, 5, 1),
        (192, 4, 5, 2),
        (320, 1, 3, 1),
    ]
    x = inverted_residuals(
        net, net.conv(net.x, 32, 3, 2, "Silu"), repeated(stages, "Silu", squeezes=True), "Sigmoid"
    )
    return net.dense(net.features(net.conv(x, 1280, then="Silu")), CLASSES)


def mobilenet_v3_body(net: Network, last_dilation: int) -> Image:
    early = [
        (16, 16, 3, 1, 0),
        (64, 24, 3, 2, 0),
        (72, 24, 3, 1, 0),
        (72, 40, 5, 2, 24),
        *[(120, 40, 5, 1, 32)] * 2,
    ]
    middle = [
        (240, 80, 3, 2, 0),
        (200, 80, 3, 1, 0),
        *[(184, 80, 3, 1, 0)] * 2,
        (480, 112, 3, 1, 120),
        (672, 112, 3, 1, 168),
    ]
    late = [(672, 160, 5, 2, 168), *[(960, 160, 5, 1, 240)] * 2]
    x = net.conv(net.x, 16, 3, 2, "HardSwish")
    for blocks, activation, dilation in (
        (early, "Relu", 1),
        (middle, "HardSwish", 1),
        (late, "HardSwish", last_dilation),
    ):
        x = inverted_residuals(net, x, [(*block, activation) for block in blocks], "HardSigmoid", dilation)
    return net.conv(x, 960, then="HardSwish")


def mobilenet_v3(net: Network) -> Image:
    return net.dense(
        net.apply("HardSwish", net.dense(net.features(mobilenet_v3_body(net, 1)), 1280)), CLASSES
    )


def deeplab_v3(net: Network) -> Image:
    x = mobilenet_v3_body(net, 2)
    pyramid = net.concat(net.conv(x, 256), *(net.conv(x, 256, 3, dilation=rate) for rate in (12, 24, 36)))
    return net.resize(net.conv(net.conv(net.conv(pyramid, 256), 256, 3), 21, then=""), 16, "linear")


def shufflenet_v2(net: Network) -> Image:
    x, side = net.pool(net.conv(net.x, 24, 3, 2), 3), net.shape[-1] // 4
    for half, depth in (58, 4), (116, 8), (232, 4):
        side //= 2
        for block in range(depth):
            left, right = (
                net.halves(x) if block else (net.conv(net.conv(x, x.channels, 3, 2, "", x.channels), half), x)
            )
            right = net.conv(net.conv(net.conv(right, half), half, 3, 1 if block else 2, "", half), half)
            x = net.reshape(net.concat(left, right), 0, 2, half, side, side)
            x = net.reshape(net.apply("Transpose", x, perm=[0, 2, 1, 3, 4]), 0, 2 * half, side, side)
    return net.dense(net.features(net.conv(x, 1024)), CLASSES)


def densenet121(net: Network) -> Image:
    x = net.pool(net.conv(net.x, 64, 7, 2), 3)
    for stage, depth in enumerate((6, 12, 24, 16)):
        parts = [net.pool(net.conv(x, x.channels // 2, then=""), 2, operator="AveragePool") if stage else x]
        for _ in range(depth):
            parts.append(
                net.conv(net.conv(net.apply("Relu", net.batch_norm(net.concat(*parts))), 128), 32, 3, then="")
            )
        x = net.apply("Relu", net.batch_norm(net.concat(*parts)))
    return net.dense(net.features(x), CLASSES)


def unet(net: Network) -> Image:
    def level(x: Image, channels: int) -> Image:
        x = net.conv(net.conv(x, channels, 3), channels, 3)
        if channels == 256:
            return x
        x = net.concat(x, net.upsample(level(net.pool(x, 2), 2 * channels), channels))
        return net.conv(net.conv(x, channels, 3), channels, 3)

    return net.conv(level(net.x, 32), 2, then="")


def super_resolution(net: Network) -> Image:
    x = net.conv(net.conv(net.conv(net.conv(net.x, 64, 5), 64, 3), 32, 3), 9, 3, then="")
    return net.apply("DepthToSpace", x, blocksize=3, mode="CRD")


def detector(net: Network) -> Image:
    """Blocks that split and concatenate, pyramid pooling, and a feature pyramid with one head."""
    conv = partial(net.conv, then="Silu")

    def block(x: Image, channels: int, depth: int) -> Image:
        parts = list(net.halves(conv(x, channels)))
        for _ in range(depth):
            parts.append(
                net.apply("Add", parts[-1], conv(conv(parts[-1], channels // 2, 3), channels // 2, 3))
            )
        return conv(net.concat(*parts), channels)

    levels = [conv(net.x, 16, 3, 2)]
    for channels, depth in (32, 1), (64, 2), (128, 2), (256, 1):
        levels.append(block(conv(levels[-1], channels, 3, 2), channels, depth))
    pools = [conv(levels.pop(), 128)]
    for _ in range(3):
        pools.append(net.pool(pools[-1], 5, 1))
    x = conv(net.concat(*pools), 256)
    for level in levels[:1:-1]:
        x = block(net.concat(net.resize(x, 2, "nearest"), level), level.channels, 1)
    return net.conv(conv(conv(x, 80, 3), 80, 3), 144, then="")


def tagger(net: Network) -> Image:
    """Two bidirectional LSTMs over a sequence."""
    hidden, x = 256, net.apply("Transpose", net.x, perm=[2, 0, 1])
    for _ in range(2):
        weights = [net.weight(2, 4 * hidden, depth, spread=depth**-0.5) for depth in (x.channels, hidden)]
        x = net.node(
            "LSTM",
            2 * hidden,
            x,
            *weights,
            net.weight(2, 8 * hidden),
            hidden_size=hidden,
            direction="bidirectional",
        )
        x = net.reshape(net.apply("Transpose", x, perm=[0, 2, 1, 3]), 0, 0, -1)
    return net.node("MatMul", 17, x, net.weight(x.channels, 17))


PHOTO = (3, 224, 224)
# Each with the shape of one input.
NETWORKS: dict[str, tuple[Callable[[Network], Image], tuple[int, ...]]] = {
    "resnet18": (partial(resnet, (2, 2, 2, 2)), PHOTO),
    "resnet50": (partial(resnet, (3, 4, 6, 3), bottleneck=True), PHOTO),
    "resnext50": (partial(resnet, (3, 4, 6, 3), bottleneck=True, groups=32), PHOTO),
    "densenet121": (densenet121, PHOTO),
    "mobilenet_v2": (mobilenet_v2, PHOTO),
    "mobilenet_v3": (mobilenet_v3, PHOTO),
    "efficientnet_b0": (efficientnet_b0, PHOTO),
    "shufflenet_v2": (shufflenet_v2, PHOTO),
    "unet": (unet, (3, 256, 256)),
    "super_resolution": (super_resolution, (1, 224, 224)),
    "deeplab_v3": (deeplab_v3, (3, 512, 512)),
    "detector": (detector, (3, 640, 640)),
    "lstm": (tagger, (128, 64)),
}
