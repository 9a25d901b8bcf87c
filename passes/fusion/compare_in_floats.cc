// A one-hot or a mask compares integers with a table of small constants, and gives far more elements than it
// reads. Rounding to float32 keeps every integer on its side of such a constant, so the comparison can be one
// of floats, which fuses with what follows it.
#include <cmath>

#include "ir/ops/elementwise.h"
#include "passes/driver/rewriter.h"
#include "passes/passes.h"

namespace tilefuse::passes {
namespace {

using ir::Function;
using ir::Value;

bool is_table_of_small_integers(const Value& value) {
  const ir::Tensor* table = value.constant();
  if (!table || !is_integer(table->type) || table->count() < 16) return false;
  bool is_small = true;
  ir::for_each_index(table->shape, [&](const ir::Extents& index) {
    is_small &= std::abs(table->get(index).as_real()) < 0x1p24;
  });
  return is_small;
}

}  // namespace

bool compare_in_floats(PassContext& context) {
  const Pattern x = any();
  const Pattern table = such_that(any(), is_table_of_small_integers);
  const auto rewrite = [=](Match& m) {
    if (m[x]->shape() == m.root()->shape()) return m.decline("it reads as many elements as it gives");
    const ir::Node& node = *m.root()->producer();
    ir::Values inputs = node.inputs();
    for (Value*& input : inputs)
      input = m.add(ir::Elementwise{Function::kCast, ElementType::kFloat32}, {input});
    return m.add(node.op(), inputs);
  };
  const Pattern comparison =
      one_of({call(Function::kEqual, {x, table}), x < table, table < x, x <= table, table <= x});
  return apply_rules(context, std::array{Rule{comparison, rewrite}});
}

}  // namespace tilefuse::passes
