// How a node can compute a part of its result from parts of its inputs.
#pragma once

#include <optional>
#include <vector>

#include "ir/graph.h"

namespace tilefuse::passes {

// The positions from `begin` up to `end` along one axis.
struct Interval {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
  friend auto operator<=>(const Interval&, const Interval&) = default;
};

// Where the axis that is split lies in one input.
struct Link {
  size_t axis;
  // Position p is p * multiplier / divisor + offset there.
  int64_t multiplier = 1;
  int64_t divisor = 1;
  int64_t offset = 0;
  // The input's axis may hold it several times over, as [3 * heads] holds the heads of [3, heads].
  int64_t repeats = 1;
  int64_t period = 0;

  // The pieces that, joined, make the input's part.
  std::vector<Interval> pieces(Interval part) const;
  // What a part must be a multiple of, for the input's to be one of `unit`.
  int64_t unit_for(int64_t unit) const;
};

struct Split {
  int64_t extent;
  // A part starts and ends on a multiple of this, or ends with the axis: a block of codes, or a head.
  int64_t unit = 1;
  // For each input. One without a link is needed whole.
  std::vector<std::optional<Link>> links;

  // The smallest part that covers `wanted`.
  Interval widen(Interval wanted) const;
};

// Along an axis of the result, whose size must be fixed.
std::optional<Split> split_result(const ir::Node& node, size_t axis);
// The node's op, for a part of this size along that axis.
ir::Op op_for_part(const ir::Node& node, size_t axis, int64_t size);

// A matmul along K. Each part gives a term of the product, and the epilogue's inputs are needed whole.
std::optional<Split> split_depth(const ir::Node& matmul);

}  // namespace tilefuse::passes
