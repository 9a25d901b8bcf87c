"""Cases for ONNX Runtime's own operators, and a few that ONNX's node tests lack."""

import numpy as np
import onnx

from tests.differential.builder import Case

# A tuple stands for normal floats of that shape.
ROWS, ROW, CACHE, ANGLES = (2, 3, 32), (32,), (2, 1, 4, 16), (9, 8)
CODES = (np.arange(5 * 2 * 8) * 37).astype(np.uint8)
NODES = {
    "y = com.microsoft.Gelu(x)": [ROWS],
    "y = com.microsoft.BiasGelu(x, b)": [ROWS, ROW],
    "y = com.microsoft.FastGelu(x, b)": [ROWS, ROW],
    "y = com.microsoft.QuickGelu<alpha = 1.5>(x)": [ROWS],
    "y = com.microsoft.FusedMatMul<alpha = 0.5, transA = 0, transB = 1>(a, b)": [ROWS, (5, 32)],
    "y = com.microsoft.FusedMatMul<transBatchA = 1, transBatchB = 0>(a, b)": [ROWS, (3, 32, 5)],
    "y = SimplifiedLayerNormalization<axis = -1, epsilon = 0.1>(x, scale)": [ROWS, ROW],
    "y, , , sum = com.microsoft.SkipLayerNormalization(x, skip, g, b, bias)": [ROWS, ROWS, ROW, ROW, ROW],
    "y, , , sum = com.microsoft.SkipSimplifiedLayerNormalization(x, skip, scale)": [ROWS, ROWS, ROW],
    "y = com.microsoft.MatMulNBits<K = 32, N = 5, bits = 4, block_size = 16>(x, w, scale)": [
        ROWS, CODES.reshape(5, 2, 8), (5, 2),
    ],
    "y = com.microsoft.MatMulNBits<K = 32, N = 5, block_size = 16>(x, w, scale, zero, groups)": [
        ROWS, CODES.reshape(5, 2, 8), (5, 2), (5, 2), np.arange(32, dtype=np.int32) % 2,
    ],
    "y = com.microsoft.GatherBlockQuantized<bits = 4, block_size = 16>(w, rows, scale)": [
        CODES.reshape(5, 16), np.int64([[4, 0, -1]]), (5, 2),
    ],
    "y = com.microsoft.RotaryEmbedding<interleaved = 0>(x, positions, cos, sin)": [
        ROWS, np.int64([[0, 1, 2], [4, 8, 3]]), ANGLES, ANGLES,
    ],
    "y = com.microsoft.RotaryEmbedding<num_heads = 2>(x, at, c, s)": [ROWS, np.int64([2]), ANGLES, ANGLES],
    "y, k2, v2 = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1, local_window_size = -1>"
    "(q, k, v, past_k, past_v, last, total)": [
        (2, 1, 32), (2, 1, 16), (2, 1, 16), CACHE, CACHE, np.int32([4, 2]), np.array(5, np.int32),
    ],
    'y, k2, v2 = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>'
    '(q, k, v, "", "", last, total)': [
        ROWS, (2, 3, 16), (2, 3, 16), np.int32([2, 2]), np.array(3, np.int32),
    ],
    "y = Cast<to = 7>(x)": [ROWS],
    "y = Cast<to = 3>(x)": [np.int64([-200, 5, 300])],
    "y = Range(start, limit, delta)": [np.array(one, np.float32) for one in (0, 0.3, 0.1)],
    "y = Not(x)": [np.array([True, False])],
}  # fmt: skip


def vendor_cases():
    random = np.random.default_rng(0)
    for text, operands in NODES.items():
        model = onnx.parser.parse_model(
            f'<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]> case () => () {{ {text} }}'
        )
        [node] = model.graph.node
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output if name)
        arrays = [
            random.standard_normal(one, np.float32) if isinstance(one, tuple) else one for one in operands
        ]
        yield Case(model, dict(zip(filter(None, node.input), arrays, strict=True)))
