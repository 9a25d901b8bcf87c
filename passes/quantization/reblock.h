#pragma once

#include <optional>

#include "ir/type.h"

namespace tilefuse::passes {

// Whether `whole` is a multiple of `part` in every run.
bool divides(const ir::Size& part, const ir::Size& whole);

// The extents of the blocks that hold, once `from` is reshaped to `to`, the same elements in the same order.
// Nothing if they are no longer boxes. [1, 1, whole] of [N, 128, 32] becomes [1, 32] of [N, 4096].
std::optional<ir::Axes> reblock(const ir::Shape& from, const ir::Axes& block, const ir::Shape& to);

}  // namespace tilefuse::passes
