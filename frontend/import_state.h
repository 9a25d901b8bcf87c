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
  // Asks for a probe in place of the first guess in the main graph: a graph that ends there, and whose run
  // binds the symbols that need hints. The import clears it if there is no such guess.
  bool probes = false;
  const ir::Graph* main_graph = nullptr;
  int64_t collective_count = 0;
};

// Thrown to end a probe.
struct ProbeEnd {};

}  // namespace tilefuse::frontend
