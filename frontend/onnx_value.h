// What a name of an ONNX model stands for while it is imported. The IR has only tensors of numbers, so
// every other kind of value is made of those.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ir/graph/graph.h"

namespace tilefuse::frontend {

// A tensor of strings, each as its int64 position in the model's table of strings. A string from the caller
// that the table lacks has a number far past its end.
struct Text {
  ir::Value* ids;
};

// A sequence of maps that all have the same keys.
struct Maps {
  ir::Value* values;  // A row for each map, and a column for each key.
  std::vector<int64_t> keys;
  bool has_text_keys = false;  // Whether the keys are positions in the table of strings.
};

// What the shapes of some tensors are known to have in common.
struct CommonShape {
  using Sizes = std::vector<std::optional<int64_t>>;

  bool is_of_nothing = true;
  std::optional<Sizes> sizes = std::nullopt;  // Missing if the ranks may differ.

  static CommonShape of(const ir::Shape& shape);
  CommonShape joined(const CommonShape& other) const;
  friend bool operator==(const CommonShape&, const CommonShape&) = default;
};

// Items of a sequence whose number only a run can tell, laid out as ValueInfo describes.
struct Packed {
  ir::Value* data;
  ir::Value* index;
  CommonShape items;

  friend bool operator==(const Packed&, const Packed&) = default;
};

// Items stay tensors of their own for as long as they can, so most sequences leave no trace in the graph.
struct Sequence {
  using Part = std::variant<ir::Value*, Packed>;

  ElementType element;
  std::vector<Part> parts = {};
};

struct Optional {
  ir::Value* is_present;
  Sequence content;
  bool holds_tensor;  // If so, that is the content's one item.
};

// A null tensor stands for an omitted input or output.
using OnnxValue = std::variant<ir::Value*, Text, Maps, Sequence, Optional>;
using OnnxValues = std::vector<OnnxValue>;

bool is_omitted(const OnnxValue& value);
// As in "a sequence", for messages.
std::string_view kind_of(const OnnxValue& value);
// The value if it is a sequence, an optional's content, or else null.
Sequence* sequence_in(OnnxValue& value);

// The same values, made of other tensors. `replacement` is called for each in turn.
OnnxValues with_tensors(OnnxValues values, const std::function<ir::Value*(ir::Value*)>& replacement);
// The same, with the first of `tensors`.
OnnxValues with_tensors(OnnxValues values, std::span<ir::Value* const> tensors);
// All that the values are made of.
ir::Values tensors_in(const OnnxValues& values);

// The tensor that a value is, or null if it is omitted. Throws for any other kind. `role` is for that error.
ir::Value* as_tensor(const OnnxValue& value, std::string_view role);
ir::Values as_tensors(const OnnxValues& values, std::string_view role);
inline OnnxValues as_values(const ir::Values& tensors) { return {tensors.begin(), tensors.end()}; }

}  // namespace tilefuse::frontend
