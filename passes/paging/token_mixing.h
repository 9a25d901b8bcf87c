#pragma once

#include "ir/graph/graph.h"

namespace tilefuse::passes {

// False only if each token has a share of the result that no other token touches. `tokens` must be the one
// symbol in the node's shapes.
bool mixes_tokens(const ir::Node& node, const ir::Size& tokens);

}  // namespace tilefuse::passes
