// What is worth taking from the host. Each partition costs a call, and keeps the host from fusing nodes or
// keeping its own layouts across it.
#pragma once

#include <optional>
#include <string_view>

#include "ort/host.h"

namespace tilefuse::ort {

// Why the host runs this node faster, if it does.
std::optional<std::string_view> slowness_of(Ort::ConstNode node);

// Of some nodes that lie among the host's, those that are connected to a product or a convolution. Each node
// must come after its inputs, and does so in the result.
Nodes worth_taking(const Nodes& nodes);

}  // namespace tilefuse::ort
