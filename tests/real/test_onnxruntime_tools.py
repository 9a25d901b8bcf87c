"""Small models as ONNX Runtime's own optimizers and quantizers write them."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tilefuse as package
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.optimizer import optimize_model

from tests.command.codes import normal, relative_error
from tests.command.operators import in_opset
from tests.real.peer import open_peer

EXPORTS = Path(__file__).parents[1] / "command" / "exports"
BERT = EXPORTS / "bert.onnx"
HEAVY = {"Attention", "Conv", "MatMul", "Normalize"}


def saved_inputs(name):
    saved = np.load(EXPORTS / f"{name}.npz")
    return {key.split("/")[2]: saved[key] for key in saved if key.startswith("0/in/")}


def operators_in(file):
    return {node.op_type for node in onnx.load(file).graph.node if node.domain == "com.microsoft"}


def peer_result(file, inputs):
    return open_peer(file).run(None, inputs)[0]


def our_result(file, inputs):
    return package.InferenceSession(file).run(None, inputs)[0]


def assert_agrees(file, inputs):
    assert relative_error(our_result(file, inputs), peer_result(file, inputs)) < 1e-5


def assert_rounds_as_well(file, original, inputs):
    """One code that is off by one spreads, so both runtimes are held against the model before rounding."""
    exact = peer_result(original, inputs)
    theirs = relative_error(peer_result(file, inputs), exact)
    assert relative_error(our_result(file, inputs), exact) < 1.2 * theirs < 0.1


@pytest.fixture
def steps(tilefuse):
    return lambda file: [
        step["op"] for step in json.loads(tilefuse("inspect", file, "--json").stdout)["steps"]
    ]


def heavy(ops):
    return [op for op in ops if op in HEAVY]


def extended(source, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options)
    return target


def fused(source, target, kind="bert", is_half=False, **choices):
    options = FusionOptions(kind)
    vars(options).update(choices)
    model = optimize_model(str(source), kind, 4, 64, options, opt_level=0)
    if is_half:
        model.convert_float_to_float16(keep_io_types=True)
    model.save_model_to_file(str(target))
    return target


@pytest.fixture
def classifier(build, random):
    """Its file and its inputs. It has an operator of each kind that the static quantizer knows."""
    nodes = """c1 = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)  r1 = Relu(c1)
        c2 = Conv<pads = [1, 1, 1, 1]>(r1, w2, b1)  sum = Add(c2, r1)  leaky = LeakyRelu(sum)
        gate = Sigmoid(leaky)  gated = Mul(gate, r1)  chosen = Where(mask, gated, leaky)
        both = Concat<axis = 1>(chosen, r1)
        small = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(both)
        mean = GlobalAveragePool(small)  flat = Flatten(mean)  dense = Gemm<transB = 1>(flat, w3, b3)
        hidden = Tanh(dense)  logits = MatMul(hidden, w4)  y = Softmax(logits)"""
    shapes = {"w1": (8, 3, 3, 3), "b1": 8, "w2": (8, 8, 3, 3), "w3": (32, 16), "b3": 32, "w4": (32, 10)}
    tensors = {name: normal(random, shape) / 5 for name, shape in shapes.items()}
    tensors |= {"x": normal(random, (16, 3, 8, 8)), "mask": random.random((8, 8)) < 0.5}
    model = in_opset(build(nodes, tensors), 17)
    onnx.save(onnx.shape_inference.infer_shapes(model.proto), model.folder / "float.onnx")
    return model.folder / "float.onnx", model.inputs


def quantize_statically(source, inputs, form, **options):
    class Reader(quantization.CalibrationDataReader):
        batches = iter([inputs])

        def get_next(self):
            return next(self.batches, None)

    target = source.with_name(f"{form.name}.onnx")
    # Without VNNI, ONNX Runtime's sums saturate unless the weights have 7 bits.
    options = {"activation_type": QuantType.QUInt8, "reduce_range": True, **options}
    quantization.quantize_static(source, target, Reader(), form, **options)
    return target


def test_the_extended_optimizer_on_convolutions(classifier, steps, tmp_path):
    source, inputs = classifier
    file = extended(source, tmp_path / "extended.onnx")
    assert operators_in(file) >= {"FusedConv", "FusedGemm"}
    assert_agrees(file, inputs)
    assert steps(file) == steps(source)


@pytest.mark.parametrize("name", ["bert", "bert_sdpa", "gpt2", "llama"])
def test_the_extended_optimizer_on_transformers(steps, tmp_path, name):
    source = EXPORTS / f"{name}.onnx"
    file = extended(source, tmp_path / "extended.onnx")
    assert operators_in(file)
    assert_agrees(file, saved_inputs(name))
    assert heavy(steps(file)) == heavy(steps(source))


@pytest.mark.parametrize(
    ("choices", "written"),
    [
        ({}, {"Attention", "BiasGelu", "EmbedLayerNormalization", "SkipLayerNormalization"}),
        ({"use_multi_head_attention": True}, {"MultiHeadAttention"}),
        ({"enable_gelu_approximation": True, "enable_embed_layer_norm": False}, {"Attention", "FastGelu"}),
    ],
)
def test_the_transformer_optimizer(steps, tmp_path, choices, written):
    file = fused(BERT, tmp_path / "fused.onnx", **choices)
    assert operators_in(file) >= written
    assert_agrees(file, saved_inputs("bert"))
    # From the first attention on, which the mask's few steps come before.
    ours, plain = steps(file), steps(BERT)
    assert heavy(ours) == heavy(plain)
    assert ours[ours.index("Attention") :] == plain[plain.index("Attention") :]


def test_the_transformer_optimizer_in_half_precision(tmp_path):
    file = fused(
        BERT,
        tmp_path / "fused.onnx",
        is_half=True,
        enable_gemm_fast_gelu=True,
        enable_gelu_approximation=True,
    )
    assert operators_in(file) >= {"Attention", "EmbedLayerNormalization"}
    inputs = saved_inputs("bert")
    assert relative_error(our_result(file, inputs), peer_result(BERT, inputs)) < 2 * np.finfo(np.float16).eps


def test_a_fused_encoder_can_be_tensor_parallel(tmp_path):
    file, inputs = fused(BERT, tmp_path / "fused.onnx"), saved_inputs("bert")
    [actual, *_] = package.Session(package.compile(file, tensor_parallel=2), threads=1).run(inputs).values()
    assert relative_error(actual, peer_result(file, inputs)) < 1e-5


@pytest.mark.parametrize("per_channel", [False, True])
def test_the_static_quantizer(classifier, steps, tmp_path, per_channel):
    source, inputs = classifier
    qdq, operators = (
        quantize_statically(
            source, inputs, form, per_channel=per_channel, extra_options={"ForceQuantizeNoInputCheck": True}
        )
        for form in (QuantFormat.QDQ, QuantFormat.QOperator)
    )
    kinds = "Add Mul Sigmoid LeakyRelu Softmax Concat Where AveragePool GlobalAveragePool"
    assert operators_in(operators) == {"QGemm", *(f"QLinear{kind}" for kind in kinds.split())}
    for file in qdq, operators, extended(qdq, tmp_path / "extended.onnx"):
        assert_rounds_as_well(file, source, inputs)
        assert heavy(steps(file)) == heavy(steps(qdq))
        assert len(steps(file)) <= len(steps(qdq))


@pytest.mark.parametrize(
    ("activations", "weights"), [(QuantType.QUInt16, QuantType.QInt16), (QuantType.QInt16, QuantType.QInt4)]
)
def test_the_domains_own_quantize_and_dequantize(classifier, activations, weights):
    source, inputs = classifier
    options = {"activation_type": activations, "weight_type": weights, "reduce_range": False}
    file = quantize_statically(
        source, inputs, QuantFormat.QDQ, extra_options={"UseQDQContribOps": True}, **options
    )
    assert operators_in(file) == {"QuantizeLinear", "DequantizeLinear"}
    assert_rounds_as_well(file, source, inputs)


@pytest.mark.parametrize("per_channel", [False, True])
def test_the_dynamic_quantizer(steps, tmp_path, per_channel):
    def quantized(source, name):
        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantization.quantize_dynamic(
            source, tmp_path / name, per_channel=per_channel, reduce_range=True, extra_options=options
        )
        return tmp_path / name

    plain = quantized(BERT, "plain.onnx")
    optimized = extended(plain, tmp_path / "extended.onnx")
    assert operators_in(optimized) >= {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"}
    of_fused = quantized(fused(BERT, tmp_path / "fused.onnx"), "of_fused.onnx")
    assert operators_in(of_fused) >= {"QAttention", "QEmbedLayerNormalization"}
    for file in optimized, of_fused:
        assert_rounds_as_well(file, BERT, saved_inputs("bert"))
        assert heavy(steps(file)) == heavy(steps(plain))


@pytest.mark.parametrize("per_channel", [False, True])
def test_the_dynamic_quantizer_on_an_lstm(build, random, tmp_path, per_channel):
    tensors = {
        "x": normal(random, (9, 2, 64)),
        "w": normal(random, (2, 128, 64)) / 8,
        "r": normal(random, (2, 128, 32)) / 6,
    }
    model = in_opset(build('y = LSTM<hidden_size = 32, direction = "bidirectional">(x, w, r)', tensors), 17)
    source, file = tmp_path / "model.onnx", tmp_path / "quantized.onnx"
    quantization.quantize_dynamic(source, file, per_channel=per_channel, reduce_range=True)
    assert operators_in(file) == {"DynamicQuantizeLSTM"}
    assert_rounds_as_well(file, source, model.inputs)


@pytest.mark.parametrize("code_book", [MatMulBnb4Quantizer.FP4, MatMulBnb4Quantizer.NF4])
def test_the_bitsandbytes_quantizer(steps, tmp_path, code_book):
    quantizer, file = MatMulBnb4Quantizer(onnx.load(BERT), code_book, 32), tmp_path / "bnb4.onnx"
    quantizer.process()
    quantizer.model.save_model_to_file(str(file))
    assert operators_in(file) == {"MatMulBnb4"}
    assert_agrees(file, saved_inputs("bert"))
    assert steps(file) == steps(BERT)
