#include "ir/graph/signature.h"

#include <fmt/format.h>

#include <algorithm>

#include "support/error.h"
#include "support/text.h"

namespace tilefuse::ir {

Size Signature::add_symbol(std::string name) {
  symbols.push_back(std::move(name));
  return Size::symbol(static_cast<int>(symbols.size() - 1), symbols.back());
}

size_t Signature::input_symbol_count() const {
  size_t count = 0;
  for (const Port& input : inputs) count = std::max(count, symbol_count(input.type.shape));
  return count;
}

size_t Signature::bind(std::span<const TensorView> tensors, std::span<int64_t> values) const {
  if (tensors.size() != inputs.size()) {
    fail(ErrorKind::kInvalidArgument, "the model takes {} inputs, but was given {}", inputs.size(),
         tensors.size());
  }
  constexpr int64_t kUnbound = -1;
  std::ranges::fill(values, kUnbound);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto& [name, type] = inputs[i];
    const TensorView& tensor = tensors[i];
    const auto refuse = [&](std::string_view detail) {
      fail(ErrorKind::kInvalidArgument, "input {} is {}{}, but the model takes {}{}", quote(name),
           tensor.type, format_list(tensor.shape), type, detail);
    };
    if (tensor.type != type.element || tensor.rank() != type.rank()) refuse("");
    for (size_t axis = 0; axis < type.rank(); ++axis) {
      const Size& size = type.shape[axis];
      const std::optional<int> symbol = size.as_symbol();
      if (symbol && values[*symbol] == kUnbound) values[*symbol] = tensor.shape[axis];
      if (size.evaluate(values) == tensor.shape[axis]) continue;
      refuse(symbol ? fmt::format(", and an earlier axis made {} {}", size, values[*symbol]) : "");
    }
  }
  const size_t bound = std::ranges::find(values, kUnbound) - values.begin();
  checks.enforce(values.first(bound));
  return bound;
}

size_t Signature::bind_results(std::span<const Type> types, std::span<const TensorView> tensors,
                               std::span<int64_t> values, size_t bound) const {
  if (tensors.size() != types.size())
    fail(ErrorKind::kInvalidPlan, "it gives {} results, not {}", tensors.size(), types.size());
  const size_t before = bound;
  for (size_t i = 0; i < types.size(); ++i) {
    const TensorView& tensor = tensors[i];
    bool fits = tensor.type == types[i].element && tensor.rank() == types[i].rank();
    for (size_t axis = 0; fits && axis < tensor.rank(); ++axis) {
      const Size& size = types[i].shape[axis];
      if (size.as_symbol() == static_cast<int>(bound)) values[bound++] = tensor.shape[axis];
      fits = size.evaluate(values) == tensor.shape[axis];
    }
    if (!fits) {
      fail(ErrorKind::kInvalidArgument, "its result {} is {}{}, but must be {}", i, tensor.type,
           format_list(tensor.shape), types[i]);
    }
  }
  checks.enforce(values.first(bound), before);
  return bound;
}

}  // namespace tilefuse::ir
