#pragma once

#include <span>
#include <string>

#include "ir/graph/graph.h"

namespace tilefuse::passes {

struct Output {
  std::string name;
  ir::Value* value;
};

std::vector<Output> outputs_of(const ir::Graph& graph);

enum class KeptInputs {
  kAll,
  kNeeded,  // Those that are read, or that bind a symbol.
};

// A copy of the part of the graph that computes these. It has no controls unless it needs one of them.
ir::Graph extract(const ir::Graph& graph, std::span<const Output> outputs,
                  KeptInputs inputs = KeptInputs::kAll);

}  // namespace tilefuse::passes
