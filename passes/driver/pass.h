#pragma once

#include <string_view>
#include <vector>

#include "ir/graph/graph.h"
#include "ir/graph/remarks.h"

namespace tilefuse::passes {

// What one run of a pass works on.
struct PassContext {
  ir::Graph& graph;
  ir::Remarks& remarks;
  // The nodes to look at, each after its inputs. At first those are all, and later only the ones near a
  // change. A node may have been erased by the time that its turn comes.
  std::vector<ir::Node*> worklist;
};

// A rewrite that is repeated until it finds nothing more to do.
struct Pass {
  std::string_view name;
  bool (*run)(PassContext&);  // Says whether it changed the graph.
};

}  // namespace tilefuse::passes
