#pragma once

#include "backend/schedule/weights.h"
#include "ir/graph/graph.h"
#include "ir/graph/remarks.h"
#include "runtime/device.h"

namespace tilefuse::schedule {

struct Options {
  // For every step that it suits. A k_splits of 0 leaves that to the scheduler.
  runtime::Tuning tuning{.k_splits = 0, .uses_winograd = true};
  PackingProgress progress;
};

struct Entry {
  std::string name;
  ir::Graph graph;
};

// Orders the steps, turns rearrangements into views, plans the memory and packs the weights.
// There is a graph for each rank, or just one. Every rank has all of each further entry point.
runtime::Shards make_plans(std::vector<ir::Graph> graphs, const runtime::Device& device,
                           const Options& options, ir::Remarks& remarks, std::vector<Entry> entries = {});

}  // namespace tilefuse::schedule
