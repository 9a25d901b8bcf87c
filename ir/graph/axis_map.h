#pragma once

#include <optional>
#include <span>
#include <vector>

#include "ir/quantization.h"

namespace tilefuse::ir {

// Where one axis of an op's result comes from. An op *maps* the axis if any range of positions along it can
// be computed from the matching range of the inputs that are linked to it, and the whole of the others. A
// softmax maps every axis but its last. Sharding splits a node along such an axis, and paging needs the
// tokens to lie on one.
//
// An op's `map_axis` fills this in, and returns whether it maps the axis. Each link function returns the
// same.
class AxisMap {
 public:
  // Position p of the result needs position offset + p / block of this axis of the input.
  struct Link {
    size_t axis;
    int64_t block = 1;
    Size offset;
  };

  // The inputs must have passed the op's `infer`, and outlive this.
  AxisMap(std::span<const Type> inputs, const Shape& result, size_t axis);

  int64_t axis() const { return axis_; }
  // The same axis, counted from the last, as broadcasting does.
  size_t from_end() const { return from_end_; }
  const Type& input(size_t number) const { return inputs_[number]; }
  // 0, 1, 2..., for Encoding::parts to pick from.
  std::span<const int64_t> input_numbers() const { return numbers_; }

  bool link(size_t input, size_t axis, const Size& offset = 0);
  // By NumPy's rules. It fails for a size that only a run can tell from 1.
  bool link_broadcast(size_t input, size_t from_end);
  // The same for this axis of each input from `first` on.
  bool link_broadcasts(size_t first = 0);
  // Codes, and the parameters of their blocks.
  bool link_encoded(const Encoding& encoding, const QuantizedTensor<int64_t>& inputs, size_t from_end);
  // For a reshape: the result has its input's elements in the same row-major order, so the shapes alone say
  // where the axis lies in the input.
  bool link_in_order() { return is_in_order_ = true; }

  // One for each input.
  std::span<const std::optional<Link>> links() const { return links_; }
  bool is_in_order() const { return is_in_order_; }

 private:
  std::span<const Type> inputs_;
  Axes numbers_;
  int64_t axis_;
  size_t from_end_;
  Size length_;
  std::vector<std::optional<Link>> links_;
  bool is_in_order_ = false;
};

}  // namespace tilefuse::ir
