#pragma once

#include "ir/graph/graph.h"

namespace tilefuse::passes {

// Whether the node may combine different tokens. False only if each token's part of the result depends on no
// other token. `tokens` must be the one symbol in the node's shapes.
bool mixes_tokens(const ir::Node& node, const ir::Size& tokens);

}  // namespace tilefuse::passes
