// Builds an ir::Loop from a function that spells one turn of it.
#pragma once

#include <functional>

#include "frontend/node_view.h"

namespace tilefuse::frontend {

// What a loop's body has to work with.
struct Turn {
  NodeView node;  // It adds its ops to the body.
  ir::Value* number;
  ir::Value* condition;
  OnnxValues carried;
  OnnxValues invariants;
};

struct LoopSketch {
  ir::Value* most_turns;  // An int64 scalar.
  ir::Value* condition;   // A bool scalar: whether to start.
  OnnxValues carried;
  OnnxValues invariants;  // All else that the body reads from around it.
  // Gives whether to go on, the carried values, and then any tensors to stack. It may be called several
  // times.
  std::function<OnnxValues(Turn&)> spell;
};

// Gives the carried values after the last turn, and then the stacks. A value that the body only appends to
// grows in place, so such a loop takes linear time.
OnnxValues add_loop(NodeView& node, const LoopSketch& sketch);

}  // namespace tilefuse::frontend
