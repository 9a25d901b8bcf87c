#include "ir/graph/op.h"

#include <fmt/format.h>

namespace tilefuse::ir {

Types Op::infer(std::span<const Type> inputs, const Origins& origins, Checks& checks) const {
  Inference inference(inputs, origins, checks);
  Types outputs = held_->infer(inference);
  for (const Type& output : outputs) {
    check_rank(output.rank());
    for (const Size& size : output.shape) inference.require_at_most(0, size, "a size is negative");
    if (const auto extents = fixed(output.shape)) byte_count(output.element, *extents);
  }
  return outputs;
}

std::optional<AxisMap> Op::map_axis(std::span<const Type> inputs, const Shape& result, size_t axis) const {
  AxisMap map(inputs, result, axis);
  return held_->map_axis(map) ? std::optional(std::move(map)) : std::nullopt;
}

std::string format_as(const Op& op) {
  const Attributes attributes = op.attributes();
  return attributes.empty() ? std::string(op.name())
                            : fmt::format("{}({})", op.name(), format_attributes(attributes));
}

}  // namespace tilefuse::ir
