#include <fmt/format.h>

#include "api/bridge.h"
#include "ir/ops/matmul.h"
#include "tests/quantized_products.h"

namespace tilefuse::test {
namespace {

using enum ElementType;
using RowPrologue = OnEachInstructionSet;

constexpr int64_t kDepth = 96;

// y = rows · w, where some nodes make the rows from x.
class Layer {
 public:
  Layer() {
    const Operand w = Operand::random({kInt4, 4}, {kDepth, 40}, {32, 1});
    weights_ = fmt::format("{}, {}, {}, {}", weight("codes", w.codes.tensor), weight("scale", w.scale),
                           weight("gain", normal({kDepth})), weight("bias", normal({kDepth})));
  }

  Model with(const std::string& nodes, const std::string& outputs = "y") const {
    return Model(fmt::format("(float[2, n, {0}] x, float[2, n, {0}] up, float[n, 1] each) => ({1}) <{2}> {{ "
                             "w = ai.tilefuse.Dequantize<block = [32, 1]>(codes, scale) "
                             "{3} y = MatMul(rows, w) }}",
                             kDepth, outputs, weights_, nodes),
                 25);
  }

 private:
  std::string weights_;
};

CompileOptions rounding() {
  CompileOptions options;
  options.quantize.activations = Activations::kInt8;
  return options;
}

// Rows that are an output too are made by a step of their own.
TEST_P(RowPrologue, GivesTheBitsOfTheStepThatItReplaces) {
  const Layer layer;
  for (const std::string nodes :
       {"rows = RMSNormalization(x, gain)", "rows = LayerNormalization(x, gain, bias)", "rows = Tanh(x)",
        "shifted = Sub(each, x)  rows = Mul(bias, shifted)",
        "s = Sigmoid(x)  silu = Mul(x, s)  rows = Mul(silu, up)"}) {
    const Model fused = layer.with(nodes);
    EXPECT_EQ(fused.steps(false, rounding()), Strings{"MatMul"}) << nodes;
    const Model unfused = layer.with(nodes, "y, rows");
    EXPECT_EQ(unfused.steps(false, rounding()).size(), 2) << nodes;
    Compiled together(fused, simd(), {.activations = kInt8});
    Compiled apart(unfused, simd(), {.threads = 1, .activations = kInt8});
    for (const int64_t count : {1, 3, 70}) {
      const Tensors inputs{normal({2, count, kDepth}), normal({2, count, kDepth}), normal({count, 1})};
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
