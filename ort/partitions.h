#pragma once

#include <exception>
#include <vector>

#include "ort/plan_cache.h"

namespace tilefuse::ort {

// Nodes that tilefuse runs as one step of the host's.
struct Partition {
  Nodes nodes;
  PlanCache::SharedPlan plan;
  // In place of the plan, if the nodes were imported but could not be compiled with the user's options.
  std::exception_ptr failure;
};

// It compiles each partition, since that is the surest test of whether tilefuse supports it. The log gets the
// reason for each node that is left to the host.
std::vector<Partition> find_partitions(Ort::ConstGraph graph, const FirmInputs& firm, const Options& options,
                                       const Ort::Logger& logger);

}  // namespace tilefuse::ort
