#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <unordered_map>
#include <utility>

#include "backend/schedule/offload.h"
#include "ir/graph/graph.h"
#include "runtime/plan_builder.h"

namespace tilefuse::schedule {

// Called with the bytes of weights packed so far, and their total.
using PackingProgress = std::function<void(int64_t done, int64_t total)>;

// The plan's value for each constant operand, by its node and position.
using WeightIds = std::map<std::pair<const ir::Node*, size_t>, runtime::ValueId>;

// Packed weights, of which equal ones share their bytes, whichever plans they are in.
class WeightPool {
 public:
  WeightPool(const runtime::Device& device, PackingProgress progress, int64_t total_bytes)
      : device_(device), progress_(std::move(progress)), total_bytes_(total_bytes) {}

  // Packs every constant in the layout that its reader prefers, and adds it to the plan, once. It
  // leaves the graph only their types, so that a weight is not held both as it was and packed.
  WeightIds add_weights(ir::Graph& graph, std::span<ir::Node* const> nodes, const Offload& offload,
                        runtime::PlanBuilder& builder);

 private:
  const runtime::Weight& intern(const ir::Tensor& tensor, std::string_view layout);

  const runtime::Device& device_;
  PackingProgress progress_;
  int64_t total_bytes_;
  int64_t done_bytes_ = 0;
  std::unordered_multimap<uint64_t, runtime::Weight> by_hash_;
};

// What add_weights counts as it goes through these nodes.
int64_t constant_bytes(std::span<ir::Node* const> nodes);

}  // namespace tilefuse::schedule
