#pragma once

#include <string>
#include <vector>

#include "frontend/guards.h"
#include "frontend/string_table.h"
#include "ir/graph/graph.h"
#include "tilefuse/model_info.h"

namespace tilefuse::frontend {

// What an import learns besides the graph. If the import fails, this holds what it had learnt by then.
struct ImportState {
  ModelInfo model;
  // It may come from an earlier import of the same model, whose numbers then stay valid.
  StringTable strings;
  Hints hints;
  std::vector<Guard> guards;
  // The first rank that was guessed for want of a hint, or left unknown. A node that then fails may do so
  // because of it.
  std::string doubt;
  // A probe is a graph that ends at the main graph's first guess. Its run binds the symbols that need hints.
  bool wants_probe = false;
  bool is_probe = false;
  std::string graph_path;  // The nodes and attributes that lead to the graph which is being imported.
  const ir::Graph* main_graph = nullptr;
  int64_t collective_count = 0;
};

// Thrown to end a probe.
struct ProbeEnd {};

}  // namespace tilefuse::frontend
