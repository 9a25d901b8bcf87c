#pragma once

#include <span>

#include "frontend/onnx/model_source.h"
#include "ir/graph/graph.h"
#include "tilefuse/compile.h"

namespace tilefuse::api {

inline frontend::ModelSource source_of(std::span<const std::byte> model) {
  return {"the model", {nullptr, model}};
}

// `open` gives the files of external data.
ir::Graph read_graph(frontend::ModelSource source, const ModelOptions& options, const FileOpener& open);

}  // namespace tilefuse::api
