#include "frontend/operators/ml/key_search.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "frontend/operators/common/subgraphs.h"
#include "frontend/operators/ml/ensemble_builder.h"
#include "frontend/operators/ml/operands.h"
#include "ir/ops/indexing.h"

namespace tilefuse::frontend {

using ir::Value;

Value* find_keys(NodeView& node, Value* x, const ir::Tensor& keys) {
  // Below these, floats hold every integer. Above, the low bits tell apart those that round to one double.
  constexpr double kFloatIntegers = 0x1p24;
  constexpr double kDoubleIntegers = 0x1p53;
  constexpr int64_t kLowBits = 0xFFF;

  const std::vector<double> reals = reals_in(keys);
  const int64_t count = std::ssize(reals);
  auto largest = static_cast<double>(count);
  if (is_integer(keys.type)) {
    for (const double key : reals) largest = std::max(largest, std::abs(key));
  }
  const bool fits_floats = largest < kFloatIntegers && keys.type != ElementType::kFloat64;
  const ElementType type = fits_floats ? ElementType::kFloat32 : ElementType::kFloat64;
  const bool needs_low_bits = largest >= kDoubleIntegers;

  Value* column = node.reshape(x, {x->type().count(), 1});
  Value* features = node.cast(column, type);
  if (needs_low_bits) {
    Value* low_bits = node.cast(with(node, ir::Function::kBitAnd, column, kLowBits), type);
    features = node.add(ir::Concat{1}, {features, low_bits});
  }

  EnsembleBuilder builder(node, features, {});
  const auto leaf_for = [&](int64_t position) {
    return builder.leaf({{{0, static_cast<double>(position)}}});
  };
  const EnsembleBuilder::Subtree absent = leaf_for(count);
  std::optional<EnsembleBuilder::Subtree> if_nan;
  std::vector<EnsembleBuilder::Case> cases;
  std::map<double, std::vector<EnsembleBuilder::Case>> cases_of_low_bits;
  for (int64_t i = 0; i < count; ++i) {
    if (needs_low_bits) {
      const auto low_bits = static_cast<double>(keys.get({i}).as_integer() & kLowBits);
      cases_of_low_bits[reals[i]].push_back({low_bits, leaf_for(i)});
    } else if (!std::isnan(reals[i])) {
      cases.push_back({reals[i], leaf_for(i)});
    } else if (!if_nan) {
      if_nan = leaf_for(i);
    }
  }
  for (auto& [rounded, own] : cases_of_low_bits)
    cases.push_back({rounded, builder.match(1, std::move(own), absent)});
  builder.add_tree(builder.match(0, std::move(cases), absent, if_nan ? &*if_nan : nullptr));
  return node.reshape(builder.finish(), x->shape());
}

}  // namespace tilefuse::frontend
