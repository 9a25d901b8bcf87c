#pragma once

#include <optional>
#include <string_view>

#include "ort/host.h"

namespace tilefuse::ort {

// Why tilefuse might answer otherwise than the host's kernel for this node, if it might. That leaves out the
// runs that fail or give NaN or an infinity, which the host repeats.
std::optional<std::string_view> disagreement_on(Ort::ConstNode node);

}  // namespace tilefuse::ort
