#include <fmt/format.h>

#include "api/bridge.h"
#include "ir/ops/matmul.h"
#include "tests/quantized_products.h"

namespace tilefuse::test {
namespace {

using enum ElementType;
using RowPrologue = OnEachInstructionSet;

constexpr int64_t kDepth = 96;

// A weight in int4, named `name`, as initializers and a node.
std::pair<std::string, std::string> int4_weight(const std::string& name, int64_t columns) {
  const Operand b = Operand::random({kInt4, 4}, {kDepth, columns}, {32, 1});
  return {weight(name + "_codes", b.codes.tensor) + ", " + weight(name + "_scale", b.scale),
          fmt::format("{0} = ai.tilefuse.Dequantize<block = [32, 1]>({0}_codes, {0}_scale) ", name)};
}

// y = rows · w, where some nodes make the rows from x.
class Layer {
 public:
  Layer() {
    for (const auto& [name, columns] : {std::pair{"w", int64_t{40}}, {"gate", kDepth}, {"up", kDepth}}) {
      const auto [initializers, node] = int4_weight(name, columns);
      weights_ += initializers + ", ";
      nodes_ += node;
    }
    weights_ += weight("gain", normal({kDepth})) + ", " + weight("bias", normal({kDepth}));
  }

  Model with(const std::string& nodes, const std::string& outputs = "y") const {
    return Model(
        fmt::format("(float[2, n, {}] x, float[n, 1] each) => ({}) <{}> {{ {} {} y = MatMul(rows, w) }}",
                    kDepth, outputs, weights_, nodes_, nodes),
        25);
  }

 private:
  std::string weights_;
  std::string nodes_;
};

CompileOptions rounding() {
  CompileOptions options;
  options.quantize.activations = Activations::kInt8;
  return options;
}

// Rows that are an output too are made by a step of their own.
TEST_P(RowPrologue, GivesTheBitsOfTheStepThatItReplaces) {
  const Layer layer;
  for (const auto& [nodes, steps] : std::vector<std::pair<std::string, size_t>>{
           {"rows = RMSNormalization(x, gain)", 1},
           {"rows = LayerNormalization(x, gain, bias)", 1},
           {"rows = Tanh(x)", 1},
           {"shifted = Sub(each, x)  rows = Mul(bias, shifted)", 1},
           {"g = MatMul(x, gate)  u = MatMul(x, up)  s = Sigmoid(g)  silu = Mul(g, s)  rows = Mul(silu, u)",
            2}}) {
    const Model fused = layer.with(nodes);
    EXPECT_EQ(fused.steps(false, rounding()), Strings(steps, "MatMul")) << nodes;
    Compiled together(fused, simd(), {.int8_activations = true});
    Compiled apart(layer.with(nodes, "y, rows"), simd(), {.threads = 1, .int8_activations = true});
    for (const int64_t count : {1, 3, 70}) {
      const Tensors inputs{normal({2, count, kDepth}), normal({count, 1})};
      EXPECT_TRUE(bytes_of(together.run(inputs)) == bytes_of(apart.run(inputs))) << nodes << ", " << count;
    }
  }
}

TILEFUSE_ON_EACH_INSTRUCTION_SET(RowPrologue);

TEST(RowPrologueFusion, LeavesWhatItCannotTake) {
  const Layer layer;
  const std::string norm = "rows = RMSNormalization(x, gain)";
  const Strings apart{"Normalize", "MatMul"};
  EXPECT_EQ(layer.with(norm).steps(), apart);  // With float activations, no phase goes over the rows.
  EXPECT_EQ(layer.with(norm, "y, rows").steps(false, rounding()), apart);
  EXPECT_EQ(layer.with("rows = Mul(each, gain)").steps(false, rounding()),
            (Strings{"Elementwise", "MatMul"}));
}

TEST(RowPrologueFusion, HasAPlainDefinition) {
  ir::MatMul op;
  op.prologue = {true, true, 0, ir::Program::of(ir::Function::kMul, std::array{kFloat32, kFloat32}, kFloat32),
                 1};
  const Tensor x = tensor_of({2, 2}, {1, 5, 4, 2}), w = tensor_of({2, 1}, {1, 10}),
               gain = tensor_of({2}, {2, 3});
  const Tensor y(kFloat32, {2, 1});
  op.evaluate(
      {std::array{api::view_of(x), api::view_of(w), api::view_of(gain)}, std::array{api::view_of(y)}});
  EXPECT_EQ(values_of(y), (Numbers{28, -28}));
}

}  // namespace
}  // namespace tilefuse::test
