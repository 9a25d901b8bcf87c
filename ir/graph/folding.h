#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ir/graph/graph.h"

namespace tilefuse::ir {

// The most elements that are tracked as sizes. Shapes, axes and split lists are all far smaller.
inline constexpr int64_t kMaxTrackedElements = 1024;

// The elements of a small integer or bool value, if they are known before the run.
std::optional<std::vector<Size>> known_sizes(const Value& value);

// A constant, or a Sizes node where an element is symbolic.
Value* add_sizes(Graph& graph, const Type& type, std::vector<Size> elements, const Origins& origins);

// What `node` gives, as a constant or as sizes, or null if that takes a run. Nothing is replaced.
// A constant is made only if it takes at most `max_bytes`.
Value* fold(Graph& graph, const Node& node, int64_t max_bytes);

}  // namespace tilefuse::ir
