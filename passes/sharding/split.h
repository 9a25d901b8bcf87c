// How a node can compute a part of its result from parts of its inputs.
#pragma once

#include <optional>
#include <vector>

#include "ir/graph/graph.h"

namespace tilefuse::passes {

// The positions from `begin` up to `end` along one axis.
struct Interval {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
  friend auto operator<=>(const Interval&, const Interval&) = default;
};

// The positions of a tensor that are divided among the ranks: an axis, or the inner factor of one. Examples
// are `heads` in an axis of batch * heads, and `columns` in a merged QKV axis of 3 * columns.
struct Dimension {
  size_t axis = 0;
  int64_t extent = 0;
  ir::Size outer = 1;  // The axis has outer * extent positions.

  // The shape of a part.
  ir::Shape narrowed(ir::Shape shape, int64_t size) const {
    shape[axis] = outer * size;
    return shape;
  }
  friend bool operator==(const Dimension&, const Dimension&) = default;
};

// Where the dimension that is split lies in one input.
struct Link {
  Dimension dimension;
  // Position p is p * multiplier / divisor + offset there.
  int64_t multiplier = 1;
  int64_t divisor = 1;
  int64_t offset = 0;

  Interval follow(Interval part) const;
  // What a part must be a multiple of, for the input's to be one of `unit`.
  int64_t unit_for(int64_t unit) const;
};

struct Split {
  Dimension dimension;
  // A part starts and ends on a multiple of this, or ends with the dimension: a block of codes, or a head.
  int64_t unit = 1;
  // For each input. One without a link is needed whole.
  std::vector<std::optional<Link>> links;

  // The smallest part that covers `wanted`.
  Interval widen(Interval wanted) const;
};

// Along a dimension of the result.
std::optional<Split> split_result(const ir::Node& node, const Dimension& dimension);

// A matmul along its columns.
std::optional<Split> split_columns(const ir::Node& matmul);
// A matmul along K. Each part gives a term of the product, and the epilogue's inputs are needed whole.
std::optional<Split> split_depth(const ir::Node& matmul);

}  // namespace tilefuse::passes
