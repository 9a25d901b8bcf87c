#pragma once

#include "frontend/node_view.h"

namespace tilefuse::frontend {

// The probabilities of k classes, [k, rows], from r [k, k, rows], in which r[i][j] is that of class i given
// that it is i or j, and r[i][i] is 0. It is the second method of Wu, Lin and Weng, iterated exactly as far
// as LIBSVM does, since that stops with errors of 1e-3.
ir::Value* couple_pairwise(NodeView& node, ir::Value* r);

}  // namespace tilefuse::frontend
