// A model's inputs and outputs, from their declarations to the graph's tensors and back.
#pragma once

#include <map>
#include <string>

#include "frontend/importer.h"
#include "frontend/node_view.h"

namespace tilefuse::frontend {

class Boundary {
 public:
  Boundary(ir::Graph& graph, const ImportOptions& options, ImportState& state)
      : graph_(graph), options_(options), state_(state), pinned_(options.dims) {
    pinned_.insert(options.optional_dims.begin(), options.optional_dims.end());
  }

  // Fills in the state's ModelInfo as far as the declarations tell.
  void declare(const OnnxModel& model);
  // Whether a declared input is one of the graph's, and not a constant.
  bool takes(const OnnxModel& model, const OnnxValueInfo& input) const;
  OnnxValue add_input(const OnnxValueInfo& input);
  void add_outputs(std::span<const OnnxValueInfo> declared, const OnnxValues& values);
  // Throws if an option names an axis or an input that the model lacks.
  void check_options(const OnnxModel& model) const;

 private:
  ValueInfo input_info(const OnnxValueInfo& input) const;
  ir::Size symbol_named(const std::string& name);
  ir::Value* add_tensor(ir::Port port, const std::vector<Dim>& shape);

  ir::Graph& graph_;
  const ImportOptions& options_;
  ImportState& state_;
  std::map<std::string, int64_t> pinned_;
  std::map<std::string, ir::Size> axes_;
};

}  // namespace tilefuse::frontend
