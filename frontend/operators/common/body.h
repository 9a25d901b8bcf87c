#pragma once

#include <map>
#include <optional>
#include <set>

#include "frontend/onnx_value.h"

namespace tilefuse::frontend {

// Adds to a control op's inputs, from `first` on, the tensors of `values` that its bodies must be given. The
// rest are weights, which a body makes again.
void append_variables(ir::Values& inputs, size_t first, const OnnxValues& values);

// A nested graph, with an input for each of its node's. Sizes that are equal outside share a symbol inside.
class Body {
 public:
  // The axes of a loop's inputs whose sizes change from turn to turn, as (input, axis).
  using Varying = std::set<std::pair<size_t, size_t>>;

  // The symbols of the axes that vary have names that start with `prefix`.
  explicit Body(const ir::Values& outer, const Varying& varying = {}, std::string_view prefix = {});

  // What stands inside for values that are the same in every turn, which are the inputs from `first` on.
  OnnxValues invariants(const OnnxValues& outer, size_t first);
  void finish(const ir::Values& outputs);

  // The size outside, if it is known there beforehand.
  std::optional<ir::Size> outside(const ir::Size& size) const;
  // The node's input for which this one of the graph's stands. Null for any other value.
  ir::Value* outside(const ir::Value* inner) const;

  ir::Graph graph;

 private:
  ir::Value* copy_of_weight(const ir::Value* weight);

  ir::Values outer_;
  std::map<int, ir::Size> outer_sizes_;  // By the symbol inside.
};

}  // namespace tilefuse::frontend
