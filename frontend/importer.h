#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>

#include "frontend/import_state.h"
#include "frontend/onnx/model_source.h"
#include "ir/graph/graph.h"

namespace tilefuse::frontend {

inline constexpr int64_t kOldestOpset = 1;
inline constexpr int64_t kNewestOpset = 28;

struct ImportOptions {
  std::map<std::string, int64_t> dims;                  // Sizes to fix, by the name of their axis.
  std::set<std::string> kept_inputs;                    // Initializers that stay inputs.
  std::map<std::string, std::vector<Dim>> shapes = {};  // In place of those that inputs declare.
  std::map<std::string, int64_t> optional_dims = {};    // As `dims`, but the model need not have them.
  std::map<std::string, ir::Tensor> initializers = {};  // In place of any of the same names.
  Hints hints = {};  // Each must name a symbol, unless the state has hints from a run.
  std::map<std::string, ir::Tensor> fixed_inputs = {};  // Constants in place of the inputs of these names.
};

// Reads an ONNX model, and spells what its outputs depend on in the IR's ops. Functions are inlined.
// All that is unsupported is listed in one error.
ir::Graph import_model(const ModelSource& source, const ImportOptions& options, ImportState& state);
inline ir::Graph import_model(const ModelSource& source) {
  ImportState state;
  return import_model(source, {}, state);
}

}  // namespace tilefuse::frontend
