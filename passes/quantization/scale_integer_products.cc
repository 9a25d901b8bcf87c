// Dynamic quantizers write a layer as cast(MatMulInteger(a, b)) * (a's scale * b's scale). An integer product
// that is given those scales applies them in the same order, while its sums are in registers. It is then a
// float matmul like any other, to which a bias is added for free, and which can merge with its neighbours.
#include <array>

#include "ir/ops/elementwise.h"
#include "ir/ops/views.h"
#include "passes/driver/rewriter.h"
#include "passes/passes.h"
#include "passes/quantization/quantized_operand.h"

namespace tilefuse::passes {
namespace {

using ir::Value;

// A longer sum of bytes may wrap, as int32 must and a scaled product does not.
constexpr int64_t kDeepest = 1 << 15;

bool is_bare_sum_of_codes(const ir::MatMul& op, const ir::Node& node) {
  const auto is_bare = [](const ir::Encoding& encoding) {
    return encoding.has_scale && encoding.decoded == ElementType::kInt32;
  };
  const std::optional<int64_t> depth = node.input(0)->shape().back().constant();
  return op.epilogue.empty() && is_bare(op.a) && is_bare(op.b) && depth > 0 && depth <= kDeepest &&
         op.is_integer_product(ir::types_of(node.inputs()));
}

// The factors for a and for b, of which either may be null.
struct Factors {
  Value* whole;
  Value* by_column;
};

std::optional<Factors> split_factor(Value* factor, const ir::Size& columns) {
  const Pattern whole = such_that(any(), [](const Value& value) { return value.type().count() == 1; });
  const Pattern by_column = such_that(any(), [&](const Value& value) {
    const ir::Size count = value.type().count();
    return value.constant() && (count == 1 || (count == columns && value.shape().back() == columns));
  });
  const Captures parts = Captures::match(one_of({whole * by_column, by_column, whole}), factor);
  return parts ? std::optional(Factors{parts[whole], parts[by_column]}) : std::nullopt;
}

// Codes that are decoded to int32 have a scale of 1, so the factor takes its place.
void apply_factor(Match& match, QuantizedOperand& operand, Value* factor) {
  operand.encoding.decoded = ElementType::kFloat32;
  if (!factor) return;
  operand.parts.scale = match.add(ir::Reshape{{factor->type().count()}}, {factor});
  const ir::Shape blocks = ir::blocks_of(operand.parts.codes->shape(), operand.encoding.block);
  for (Value** part : operand.block_parameters()) *part = match.add(ir::Broadcast{blocks}, {*part});
}

Rule scaled_product() {
  const Pattern sums = op<ir::MatMul>({any()}, is_bare_sum_of_codes);
  const Pattern factor =
      such_that(any(), [](const Value& value) { return value.element() == ElementType::kFloat32; });
  const auto rewrite = [=](Match& match) -> Value* {
    const std::optional<Factors> factors = split_factor(match[factor], match[sums]->shape().back());
    if (!factors) return match.decline("its factor is not one number, times a constant for each column");
    MatMulNode matmul = MatMulNode::of(*match[sums]->producer());
    if (factors->by_column) matmul.b.encoding.block.back() = 1;
    apply_factor(match, matmul.a, factors->whole);
    apply_factor(match, matmul.b, factors->by_column);
    return match.add(matmul.encoded_op(), matmul.inputs());
  };
  return {cast(sums) * factor, rewrite, "scaled integer product"};
}

}  // namespace

bool scale_integer_products(PassContext& context) {
  return apply_rules(context, std::array{scaled_product()});
}

}  // namespace tilefuse::passes
