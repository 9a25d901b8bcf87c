#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <utility>

#include "ir/graph.h"
#include "runtime/plan_builder.h"

namespace tilefuse::schedule {

// Called with the bytes of weights packed so far, and their total.
using PackingProgress = std::function<void(int64_t done, int64_t total)>;

// The plan's value for each constant operand, by its node and position.
using WeightIds = std::map<std::pair<const ir::Node*, size_t>, runtime::ValueId>;

// Packs every constant in the layout that its reader prefers, and adds it to the plan. Weights with
// equal contents are added once.
WeightIds add_weights(std::span<ir::Node* const> nodes, const runtime::Device& device,
                      runtime::PlanBuilder& builder, const PackingProgress& progress);

}  // namespace tilefuse::schedule
