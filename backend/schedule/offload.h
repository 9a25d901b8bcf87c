#pragma once

#include <unordered_map>
#include <unordered_set>

#include "ir/graph/graph.h"
#include "runtime/device.h"

namespace tilefuse::schedule {

// Which nodes of a graph run on a device with memory of its own. The others run on its host.
class Offload {
 public:
  // Adds a transfer wherever a value is needed on the other of host and device. Inputs and outputs are the
  // host's, and weights are on both.
  Offload(ir::Graph& graph, const runtime::Device& device);

  bool runs_on_device(const ir::Node& node) const;
  bool lies_on_device(const ir::Value* value) const;

 private:
  bool is_worth_offloading(const ir::Node& node, runtime::Affinity affinity) const;
  ir::Value* transferred(ir::Graph& graph, ir::Value* value);

  std::unordered_set<const ir::Node*> offloaded_;
  std::unordered_map<const ir::Value*, ir::Value*> on_other_side_;
};

}  // namespace tilefuse::schedule
