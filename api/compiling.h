#pragma once

#include <functional>
#include <span>

#include "frontend/importer.h"
#include "ir/graph/remarks.h"
#include "runtime/plan.h"
#include "tilefuse/compile.h"

namespace tilefuse::api {

inline frontend::ModelSource source_of(std::span<const std::byte> model) {
  return {"the model", {nullptr, model}};
}

// `open` gives the files of external data. Of `changes`, the fixed inputs and the shapes count.
ir::Graph read_graph(frontend::ModelSource source, const ModelOptions& options, const FileOpener& open,
                     frontend::ImportState& state, const frontend::ImportOptions& changes = {});

// From the file to a plan for each rank. It leaves in `state.model` what the plan says of itself.
runtime::Shards run_pipeline(frontend::ModelSource model, const CompileOptions& options,
                             const FileOpener& open, frontend::ImportState& state, ir::Remarks& remarks);

struct ModelFiles {
  FileOpener open;
  // Throws if any has changed since it was opened, and else gives their paths.
  std::function<std::vector<std::filesystem::path>()> verify;
};

Plan compile_source(frontend::ModelSource model, const CompileOptions& options, frontend::ImportState& state,
                    const ModelFiles& files);

}  // namespace tilefuse::api
