#include <algorithm>
#include <cmath>

#include "ir/ops/attention.h"
#include "ir/ops/indexing.h"
#include "ir/ops/matmul.h"
#include "ir/ops/reductions.h"
#include "ir/ops/views.h"
#include "passes/driver/rewriter.h"
#include "passes/passes.h"

namespace tilefuse::passes {
namespace {

using ir::Value;

bool has_one_reader(const Value& value) { return value.uses().size() == 1 && !value.is_graph_output(); }
bool is_narrow_float(const Value& value) { return ir::is_float32_or_half(value.element()); }

bool is_quantized(const Value& product) {
  const ir::MatMul& op = *product.producer_as<ir::MatMul>();
  return op.a.has_scale || op.b.has_scale || op.indexed;
}

// Queries or keys, with the scale that some exporters put on them instead of on the scores.
struct Scaled {
  Pattern tensor = such_that(any(), [](const Value& value) { return value.rank() >= 2; });
  Pattern factor = any_scalar();
  Pattern divisor = such_that(any_scalar(), [](const Value& value) {
    return std::abs(value.scalar().value_or(0)) >= 1;  // So that its reciprocal cannot overflow.
  });
  Pattern pattern = one_of({such_that(one_of({tensor * factor, tensor / divisor}), has_one_reader), tensor});

  double scale(const Match& m) const {
    return m[factor] ? *m[factor]->scalar() : m[divisor] ? 1 / *m[divisor]->scalar() : 1;
  }
};

// If the scores start by being scaled down, takes that out of `scores` and gives the factor, or else 1.
// It costs far less on the queries, and cannot overflow there.
double take_out_scale(ir::Program& scores) {
  using Kind = ir::Instruction::Kind;
  const std::span<const ir::Instruction> all = scores.instructions();
  const auto is_product = [&](ir::Register r) { return all[r].kind == Kind::kInput && all[r].input == 0; };
  const auto reads_product = [&](const ir::Instruction& one) {
    return std::ranges::any_of(one.operands(), is_product);
  };
  if (std::ranges::count_if(all, reads_product) != 1) return 1;

  const auto scaling = std::ranges::find_if(all, reads_product);
  const auto [left, right, unused] = scaling->arguments;
  const bool divides = scaling->function == ir::Function::kDiv && is_product(left);
  const ir::Instruction& other = all[is_product(left) ? right : left];
  if ((!divides && scaling->function != ir::Function::kMul) || other.kind != Kind::kLiteral) return 1;
  const double factor = divides ? 1 / other.literal : other.literal;
  const bool is_harmless = factor > 0x1p-20 && factor <= 1;
  if (!is_harmless) return 1;
  scores =
      scores.bypassing(static_cast<ir::Register>(scaling - all.begin()), is_product(left) ? left : right);
  return factor;
}

bool appends_column(const ir::Concat& op, const ir::Node& node) {
  return node.inputs().size() == 2 && op.axis + 1 == std::ssize(node.output()->shape()) &&
         node.input(1)->shape().back() == 1;
}

Rule attention() {
  const Scaled q;
  const Scaled k;
  const Pattern v = any();
  const Pattern product = op<ir::MatMul>({q.pattern, k.pattern});
  const Pattern logits = one_of({product, any()});
  // A sink is one more score, whose weight is dropped.
  const Pattern sinks = any();
  const auto drops_last = [](const ir::Slice& op, const ir::Node& node) {
    return op.axis + 1 == std::ssize(node.output()->shape()) && op.start == 0 && op.step == 1 &&
           op.count + 1 == node.input(0)->shape().back();
  };
  const Pattern softmax =
      one_of({op<ir::Slice>({op<ir::Softmax>({op<ir::Concat>({logits, sinks}, appends_column)})}, drops_last),
              op<ir::Softmax>({logits})});
  // Half-precision models take the softmax in float32, and cast back.
  const Pattern narrowed = one_of({cast(softmax), softmax});
  const Pattern guarded = select(call(ir::Function::kIsNan, {narrowed}), exactly(0), narrowed);
  const auto is_bare = [](const ir::MatMul& op, const ir::Node&) { return op.epilogue.empty(); };

  // Only here to be reported: a softmax along another axis is imported with a transpose on either side.
  const Pattern sideways = op<ir::Transpose>({softmax});

  const auto rewrite = [=](Match& m) {
    if (m[sideways]) return m.decline("the softmax is not along the last axis, or its result is transposed");
    if (!m[product])
      return m.decline("the softmax reads more than a matmul and elementwise ops that only it needs");
    if (is_quantized(*m[product]) || is_quantized(*m.root()))
      return m.decline("one of its matmuls has a quantized operand");
    if (!is_narrow_float(*m[q.tensor]) || !is_narrow_float(*m[product]) || !is_narrow_float(*m[v])) {
      return m.decline("it is not in float32, float16 or bfloat16");
    }
    const ir::Values& first_inputs = m[product]->producer()->inputs();
    ir::Values inputs{m[q.tensor], m[k.tensor], m[v]};
    inputs.insert(inputs.end(), first_inputs.begin() + ir::MatMul().operand_count(), first_inputs.end());
    ir::Program scores = m[product]->producer_as<ir::MatMul>()->epilogue;
    const double query_scale = q.scale(m) * take_out_scale(scores);
    if (m[sinks])
      inputs.push_back(m[sinks]->producer_as<ir::Broadcast>() ? m[sinks]->producer()->input(0) : m[sinks]);
    return m.add(ir::Attention{scores, query_scale, k.scale(m), m[guarded] != nullptr, m[sinks] != nullptr},
                 inputs);
  };
  return {op<ir::MatMul>({one_of({guarded, narrowed, sideways}), v}, is_bare), rewrite, "attention"};
}

}  // namespace

bool fuse_attention(PassContext& context) {
  // Whatever scales and masks the scores first becomes their matmul's epilogue.
  bool changed = false;
  for (const ir::Node* node : context.worklist) {
    if (!node->op().as<ir::Softmax>()) continue;
    Value* scores = node->input(0);
    const auto* concat = scores->producer_as<ir::Concat>();
    if (concat && appends_column(*concat, *scores->producer())) scores = scores->producer()->input(0);
    changed |= fuse_elementwise_ending_in(context.graph, scores);
  }
  return apply_rules(context, std::array{attention()}) || changed;
}

}  // namespace tilefuse::passes
