#pragma once

#include <string>
#include <vector>

#include "frontend/guards.h"
#include "frontend/string_table.h"
#include "tilefuse/model_info.h"

namespace tilefuse::frontend {

// What an import learns besides the graph. If the import fails, this holds what it had learnt by then.
struct ImportState {
  ModelInfo model;
  // It may come from an earlier import of the same model, whose numbers then stay valid.
  StringTable strings;
  Hints hints;
  std::vector<Guard> guards;
  // The first rank that was guessed for want of a hint, or left unknown. A later failure may be due to it.
  std::string doubt;
  int64_t collective_count = 0;
};

}  // namespace tilefuse::frontend
