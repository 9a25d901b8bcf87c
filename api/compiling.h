#pragma once

#include <functional>
#include <span>

#include "frontend/import_state.h"
#include "frontend/onnx/model_source.h"
#include "ir/graph/graph.h"
#include "tilefuse/compile.h"

namespace tilefuse::api {

inline frontend::ModelSource source_of(std::span<const std::byte> model) {
  return {"the model", {nullptr, model}};
}

// `open` gives the files of external data.
ir::Graph read_graph(frontend::ModelSource source, const ModelOptions& options, const FileOpener& open,
                     frontend::ImportState& state);

struct ModelFiles {
  FileOpener open;
  // Throws if any has changed since it was opened, and else gives their paths.
  std::function<std::vector<std::filesystem::path>()> verify;
};

Plan compile_source(frontend::ModelSource model, const CompileOptions& options, frontend::ImportState& state,
                    const ModelFiles& files);

}  // namespace tilefuse::api
