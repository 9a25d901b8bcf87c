#pragma once

#include <optional>
#include <set>
#include <span>
#include <string_view>

#include "ort/host.h"

namespace tilefuse::ort {

// Why tilefuse's result for this node might differ from that of the host, ONNX Runtime, if it might. Runs
// that fail or give NaN or an infinity do not count, since the host repeats them.
std::optional<std::string_view> disagreement_on(Ort::ConstNode node);

// The ids of the nodes that take a maximum or a minimum whose NaN might not reach any float output, because a
// comparison or a cast comes after it. tilefuse passes NaN on there while the host may not, and no run would
// be repeated. Each node must come after its inputs.
std::set<size_t> extremes_with_hidden_nan(std::span<const Ort::ConstNode> nodes);

}  // namespace tilefuse::ort
