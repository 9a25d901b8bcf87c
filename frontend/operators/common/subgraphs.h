// Small subgraphs and checks that many importers need.
#pragma once

#include <map>
#include <string>

#include "frontend/node_view.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::frontend {

// Spells a part of `node` as another ONNX operator, in its form of opset 21, and gives the outputs.
ir::Values spell_all(NodeView& node, std::string_view type, const ir::Values& inputs,
                     OnnxAttributes attributes, size_t output_count);
ir::Value* spell(NodeView& node, std::string_view type, const ir::Values& inputs,
                 OnnxAttributes attributes = {});

// function(x, constant)
ir::Value* with(NodeView& node, ir::Function function, ir::Value* x, double constant);
// function(x, size), for an int64 x.
ir::Value* with_size(NodeView& node, ir::Function function, ir::Value* x, const ir::Size& size);

// A scalar.
inline ir::Value* size_as(NodeView& node, const ir::Size& size, ElementType type) {
  return node.cast(node.sizes({}, {size}), type);
}

inline ir::Shape joined(ir::Shape front, const ir::Shape& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

// 0, 1, ..., count - 1, followed by `trailing_axes` axes of size 1.
ir::Value* positions(NodeView& node, const ir::Size& count, size_t trailing_axes = 0);
// With a new axis of size 1, which has this position in the result.
ir::Value* unsqueeze(NodeView& node, ir::Value* x, size_t axis);
ir::Value* swap_axes(NodeView& node, ir::Value* x, size_t one, size_t other);
// As [what comes before the axis, the axis, what comes after it].
ir::Shape around_axis(NodeView& node, const ir::Shape& shape, const ir::Size& axis);

// What to divide x by, so that a sum of its powers along `axes` neither overflows nor underflows: the largest
// magnitude, or 1 where that is 0 or not finite.
ir::Value* safe_scale(NodeView& node, ir::Value* x, const ir::Axes& axes);

// The integers as int64. A run fails if one of them is negative or above `most`.
ir::Value* checked_lengths(NodeView& node, ir::Value* lengths, const ir::Size& most);
void require_floats(const ir::Value* value, std::string_view role);
// Gives them as int64.
ir::Value* require_integers(NodeView& node, ir::Value* value, std::string_view role);

// What the word in a string attribute stands for.
template <class T>
T choice(NodeView& node, std::string_view name, const char* fallback, const std::map<std::string, T>& known) {
  const std::string word = node.optional_attribute<std::string>(name).value_or(fallback);
  if (!known.contains(word)) fail(ErrorKind::kInvalidModel, "its {} cannot be {}", name, quote(word));
  return known.at(word);
}

}  // namespace tilefuse::frontend
