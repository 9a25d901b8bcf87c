// The graphs that an exported decoder is compiled from, for generating.
#pragma once

#include "backend/schedule/scheduler.h"
#include "frontend/importer.h"
#include "ir/decoder_ports.h"

namespace tilefuse::api {

// Imports the decoder again, with some of its inputs fixed, or of other shapes.
using Reimport = std::function<ir::Graph(const frontend::ImportOptions& changes)>;

struct PageableGraphs {
  ir::Graph step;  // Its outputs are only the logits and the presents.
  bool is_cached_branch = false;
  std::vector<schedule::Entry> entries = {};  // The one that projects an encoder's result, if it needs that.
};

// A merged decoder has one branch for its first step, and one for the others. Throws passes::Unpageable.
PageableGraphs pageable_graphs(const ir::Graph& whole, const ir::DecoderPorts& ports,
                               const Reimport& reimport);

}  // namespace tilefuse::api
