#include <fmt/ranges.h>

#include <cmath>

#include "tests/cuda/gpu.h"

namespace tilefuse::test {
namespace {

using enum ElementType;
using Elementwise = OnGpu;
using Movement = OnGpu;
using Rows = OnGpu;

Tensor with_special_values(const Shape& shape, ElementType type) {
  return with(normal(shape, type, 2), {{0, 0}, {1, NAN}, {2, INFINITY}, {3, -INFINITY}, {4, -0.0}, {5, 0.5}});
}

// An output for each of the nodes, which read the inputs.
Model model_of(const Tensors& inputs, const Strings& nodes, const std::string& constants = "") {
  Strings ports;
  Strings outputs;
  std::string body;
  for (const Tensor& input : inputs)
    ports.push_back(fmt::format("{}{} {:c}", onnx_type(input.type()),
                                input.shape().empty() ? "" : fmt::format("{}", input.shape()),
                                'a' + ports.size()));
  for (const std::string& node : nodes)
    body += fmt::format("{} = {} ", outputs.emplace_back(fmt::format("y{}", outputs.size())), node);
  return Model(fmt::format("({}) => ({}) {} {{ {} }}", fmt::join(ports, ", "), fmt::join(outputs, ", "),
                           constants, body),
               24);
}

TEST_F(Elementwise, EveryFunctionOfFloats) {
  Strings nodes{"Mod<fmod = 1>(a, b)", "Gelu<approximate = \"tanh\">(a)"};
  for (const char* op :
       {"Neg",   "Abs",   "Sign",      "Floor", "Ceil",    "Round",    "Sqrt", "Exp",  "Log",   "Sin",
        "Cos",   "Tanh",  "Erf",       "Tan",   "Asin",    "Acos",     "Atan", "Sinh", "Cosh",  "Asinh",
        "Acosh", "Atanh", "LeakyRelu", "Relu",  "Sigmoid", "Softplus", "Gelu", "Elu",  "IsNaN", "IsInf"})
    nodes.push_back(fmt::format("{}(a)", op));
  for (const char* op : {"Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Equal", "Less", "LessOrEqual"}) {
    nodes.push_back(fmt::format("{}(a, b)", op));
    nodes.push_back(fmt::format("{}(b, a)", op));
  }
  for (const ElementType type : {kFloat32, kFloat16, kBfloat16, kFloat64}) {
    const Tensors inputs{with_special_values({3, 19}, type), normal({19}, type)};
    ASSERT_TRUE(agrees_on_gpu(model_of(inputs, nodes), inputs, tolerance_for(type))) << name_of(type);
  }
}

TEST_F(Elementwise, EveryFunctionOfIntegersWraps) {
  for (const ElementType type : {kInt8, kUint8, kInt16, kInt32, kUint32, kInt64, kUint64}) {
    Strings nodes{"Neg(a)",
                  "Abs(a)",
                  "Sign(a)",
                  "BitwiseNot(a)",
                  "Mod<fmod = 1>(a, b)",
                  "Pow(a, c)",
                  "BitShift<direction = \"LEFT\">(a, c)",
                  "BitShift<direction = \"RIGHT\">(a, c)"};
    for (const char* op : {"Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Equal", "Less", "LessOrEqual",
                           "BitwiseAnd", "BitwiseOr", "BitwiseXor"})
      nodes.push_back(fmt::format("{}(a, b)", op));
    const Tensors inputs{normal({40}, kInt64, 1e18).cast(type), with(integers({40}, 1, 100, type), {{0, -7}}),
                         integers({40}, 0, 66, type)};
    ASSERT_TRUE(agrees_on_gpu(model_of(inputs, nodes), inputs)) << name_of(type);
  }
}

TEST_F(Elementwise, CastsBetweenAllTypes) {
  const std::array types{kFloat32, kFloat16, kBfloat16, kFloat64,      kBool,       kInt8,          kUint8,
                         kInt32,   kInt64,   kUint64,   kFloat8E4m3fn, kFloat8E5m2, kFloat8E5m2fnuz};
  Strings nodes;
  for (const ElementType to : types) nodes.push_back(fmt::format("Cast<to = {}>(a)", std::to_underlying(to)));
  const Tensor values = with(normal({50}, kFloat64, 40),
                             {{0, 0}, {1, 1 + 0x1p-11 + 0x1p-40}, {2, 1e5}, {3, 1e-9}, {4, 0x1p63}});
  for (const ElementType from : types) {
    const Tensors inputs{values.cast(from)};
    ASSERT_TRUE(agrees_on_gpu(model_of(inputs, nodes), inputs, 0)) << name_of(from);
  }
  const Tensors packed{values.cast(kInt4), values.cast(kFloat4E2m1)};
  EXPECT_TRUE(
      agrees_on_gpu(model_of(packed, {"Cast<to = 1>(a)", "Cast<to = 6>(a)", "Cast<to = 10>(b)"}), packed, 0));
}

// Values that are read again and again try the accumulator's temporaries.
TEST_F(Elementwise, RandomProgramsAloneAndAsEpilogues) {
  const std::array ops{"Add", "Sub", "Mul", "Max", "Min"};
  for (int program = 0; program < 40; ++program) {
    std::string nodes = program % 2 == 0 ? "v0 = Neg(a) " : "v0 = MatMul(a, w) ";
    Strings names{"b", "c", "half", "v0"};
    const auto any = [&] { return names[random_below(static_cast<int>(names.size()))]; };
    for (int i = 1, length = 1 + random_below(14); i <= length; ++i) {
      Strings operands{names.back(), any(), any()};
      std::swap(operands[0], operands[random_below(2)]);
      const std::string& name = names.emplace_back(fmt::format("v{}", i));
      nodes += i % 4 == 3 ? fmt::format("c{0} = Less(b, c) {0} = Where(c{0}, {1}, {2}) ", name, operands[0],
                                        operands[1])
                          : fmt::format("{} = {}({}, {}) ", name, ops[random_below(ops.size())], operands[0],
                                        operands[1]);
    }
    const Model model(fmt::format(
        "(float[3, 20] a, float[20] b, float[3, 1] c) => ({}) <float half = {{0.5}}, {}> {{ {} }}",
        names.back(), weight("w", normal({20, 20}, kFloat32, 0.2)), nodes));
    ASSERT_TRUE(agrees_on_gpu(model, {normal({3, 20}), normal({20}), normal({3, 1})})) << nodes;
  }
}

TEST_F(Elementwise, BroadcastsOverManyAxes) {
  const Tensors inputs{normal({2, 1, 3, 1, 2, 1, 2, 1, 5}), normal({2, 1, 2, 1, 3, 1, 2, 1})};
  EXPECT_TRUE(agrees_on_gpu(model_of(inputs, {"Add(a, b)", "Pow(a, b)", "Transpose(a)"}), inputs));
}

TEST_F(Elementwise, QuantizesAndDequantizesInBlocks) {
  const Tensors inputs{normal({2, 6, 10}, kFloat32, 20), integers({2, 2, 10}, 1, 4, kFloat32),
                       integers({2, 2, 10}, -9, 9, kInt8), integers({2, 6, 10}, -8, 7, kInt4)};
  EXPECT_TRUE(
      agrees_on_gpu(model_of(inputs, {"QuantizeLinear<axis = 1, block_size = 4>(a, b, c)",
                                      "DequantizeLinear<axis = 1, block_size = 4>(y0, b, c)",
                                      "DequantizeLinear<axis = 1, block_size = 4, output_dtype = 10>(d, b)"}),
                    inputs, 0));
}

TEST_F(Movement, CopiesAndGathersOfEachSize) {
  for (const ElementType type : {kInt8, kFloat16, kFloat32, kInt64}) {
    const Tensors inputs{normal({3, 4, 5}, type, 30), integers({2, 3}, -3, 2),
                         integers({3, 2, 5}, -4, 3, kInt32), integers({3, 6, 2}, -3, 2)};
    const Model model = model_of(
        inputs,
        {"Gather<axis = 0>(a, b)", "Gather<axis = 1>(a, b)", "Gather<axis = 2>(a, b)",
         "GatherElements<axis = 1>(a, c)", "GatherND(a, d)", "GatherND<batch_dims = 1>(a, d)",
         "Transpose<perm = [2, 0, 1]>(a)", "Concat<axis = 1>(a, y3, a)", "Slice(a, last, before, one, last)"},
        "<int64[1] one = {1}, int64[1] last = {-1}, int64[1] before = {-9}>");
    ASSERT_TRUE(agrees_on_gpu(model, inputs, 0)) << name_of(type);
  }
  const Tensors nibbles{integers({3, 5}, -8, 7, kInt4)};
  EXPECT_TRUE(agrees_on_gpu(model_of(nibbles, {"Transpose(a)"}), nibbles));
}

TEST_F(Movement, SizesAndRangesFollowTheShapes) {
  const Model model(
      "(float[m, n] x) => (s, r) <int64 zero = {0}, int64 one = {1}> { s = Shape(x) n = Gather(s, one) r = "
      "Range(zero, n, one) }");
  for (const int64_t columns : {300, 7}) EXPECT_TRUE(agrees_on_gpu(model, {normal({2, columns})}));
}

TEST_F(Movement, AnEmbeddingReadsTheWeightOfItsHead) {
  const Model model(
      fmt::format("(int64[n] i) => (e, y) <{}> {{ e = Gather(w, i) t = Transpose(w) y = MatMul(e, t) }}",
                  weight("w", normal({50, 96}))));
  const Tensors inputs{integers({7}, -50, 49)};
  for (const std::string format : {"", "int4", "mxfp4", "nvfp4", "fp8", "bf16"}) {
    const CompileOptions options{.quantize = {format}};
    ASSERT_EQ(model.steps(false, options).front(), "Lookup") << format;
    ASSERT_TRUE(gives(model.compile(for_gpu(options)), inputs, Session(model.compile(options)).run(inputs)))
        << format;
  }
}

TEST_F(Movement, ANanInATableStaysInItsPlace) {
  for (const ElementType type : {kFloat8E4m3fn, kFloat8E5m2}) {
    const Model model(
        fmt::format(
            "(int64[n] i) => (y) <float s = {{0.5}}, {}> {{ t = DequantizeLinear(w, s) y = Gather(t, i) }}",
            weight("w", with(normal({16, 64}, type), {{67, NAN}}))),
        24);
    EXPECT_TRUE(agrees_on_gpu(model, {tensor_of({2}, {1, 2}, kInt64)}, 0)) << name_of(type);
  }
}

TEST_F(Rows, NormsSoftmaxAndReductionsOfAnyLength) {
  for (const ElementType type : {kFloat32, kFloat16}) {
    for (const int64_t length : {1, 13, 2100}) {
      const Tensors inputs{normal({2, 3, length}, type), normal({length}, type)};
      const Model model = model_of(inputs,
                                   {"LayerNormalization(a, b, b)", "RMSNormalization(a, b)", "Softmax(a)",
                                    "Softmax<axis = 1>(a)", "ReduceMean(a, last)", "ReduceSum(a, outer)",
                                    "ReduceMax(a)", "ReduceMin(a, last)", "ReduceProd(a, first)"},
                                   "<int64[1] last = {-1}, int64[1] first = {0}, int64[2] outer = {0, 2}>");
      ASSERT_TRUE(agrees_on_gpu(model, inputs, 2 * tolerance_for(type))) << name_of(type) << " " << length;
    }
  }
}

TEST_F(Rows, SpecialValuesAndTies) {
  const Tensors inputs{
      tensor_of({5, 4}, {1, NAN, 3,         NAN,       0,         -0.0,      -1,        0, INFINITY, 1,
                         2, 3,   -INFINITY, -INFINITY, -INFINITY, -INFINITY, -INFINITY, 2, 2,        1})};
  EXPECT_TRUE(agrees_on_gpu(
      model_of(inputs,
               {"Softmax(a)", "ArgMax<axis = 1>(a)", "ArgMin<axis = 1>(a)",
                "ArgMax<axis = 0, select_last_index = 1>(a)", "ReduceMax(a, last)", "ReduceMin(a, last)"},
               "<int64[1] last = {-1}>"),
      inputs));
  const Model top("(float[2, 3000] x) => (v, i) <int64[1] k = {5}> { v, i = TopK(x, k) }");
  EXPECT_TRUE(agrees_on_gpu(top, {integers({2, 3000}, -999, 999, kFloat32)}));
}

TEST_F(Rows, RotatesHalvesAndNeighbours) {
  const Tensors inputs{normal({2, 3, 5, 12}), normal({2, 5, 4}), normal({2, 5, 4})};
  EXPECT_TRUE(
      agrees_on_gpu(model_of(inputs, {"RotaryEmbedding<rotary_embedding_dim = 8>(a, b, c)",
                                      "RotaryEmbedding<interleaved = 1, rotary_embedding_dim = 8>(a, b, c)"}),
                    inputs));
}

}  // namespace
}  // namespace tilefuse::test
