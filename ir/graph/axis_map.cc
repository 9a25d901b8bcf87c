#include "ir/graph/axis_map.h"

#include <algorithm>

namespace tilefuse::ir {

AxisMap::AxisMap(std::span<const Type> inputs, const Shape& result, size_t axis)
    : inputs_(inputs),
      numbers_(all_axes(inputs.size())),
      axis_(static_cast<int64_t>(axis)),
      from_end_(result.size() - 1 - axis),
      length_(result[axis]),
      links_(inputs.size()) {}

bool AxisMap::link(size_t input, size_t axis, const Size& offset) {
  links_[input] = {.axis = axis, .offset = offset};
  return true;
}

bool AxisMap::link_broadcast(size_t input, size_t from_end) {
  const Shape& shape = inputs_[input].shape;
  if (from_end >= shape.size()) return true;
  const size_t axis = shape.size() - 1 - from_end;
  return shape[axis] == length_ ? link(input, axis) : shape[axis] == 1;
}

bool AxisMap::link_broadcasts(size_t first) {
  return std::ranges::all_of(input_numbers().subspan(first),
                             [&](size_t input) { return link_broadcast(input, from_end_); });
}

bool AxisMap::link_encoded(const Encoding& encoding, const QuantizedTensor<int64_t>& inputs,
                           size_t from_end) {
  if (!link_broadcast(inputs.codes, from_end)) return false;
  const int64_t block = encoding.has_scale ? encoding.block_from_end(from_end) : Encoding::kWhole;
  if (!links_[inputs.codes] || block == Encoding::kWhole) return true;
  links_[inputs.scale] = {.axis = links_[inputs.codes]->axis, .block = block};
  if (encoding.has_zero_point && inputs_[inputs.zero_point].rank() > 0)
    links_[inputs.zero_point] = links_[inputs.scale];
  return true;
}

}  // namespace tilefuse::ir
