// A value that a body only appends to need not be copied whole: the body can give just what is new.
#pragma once

#include <optional>

#include "frontend/node_view.h"

namespace tilefuse::frontend {

// A value as `base`, followed by some pieces along an axis.
struct Growth {
  ir::Value* base;
  std::optional<int64_t> axis = std::nullopt;  // Missing if there are no pieces.
  ir::Values pieces = {};

  // The pieces as one tensor. With none, it is empty along `axis_if_none`.
  ir::Value* gain(NodeView& node, int64_t axis_if_none) const;
};

// It looks through the Concats that made `value`, as far as `stop`. A value that its graph reads has no
// pieces, since it must be joined in any case.
Growth growth_of(ir::Value* value, const ir::Value* stop = nullptr);

}  // namespace tilefuse::frontend
