#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ort/submodel.h"

namespace tilefuse::ort {

// The sets of nodes that tilefuse can run as one step each of the host's. `on_refusal` gets the reason for
// each node, or set, that is left to the host.
std::vector<Nodes> find_partitions(Ort::ConstGraph graph, const FirmInputs& firm,
                                   const std::function<void(const std::string&)>& on_refusal);

}  // namespace tilefuse::ort
