#pragma once

#include "passes/paging/prover.h"

namespace tilefuse::passes {

// What an attention does with its scores, once its mask is taken out.
struct CausalScores {
  ir::Program program;
  int64_t window = 0;
};

// Proves that in every step and for every head, the attention's mask hides just the keys after each query and
// those before a window, and treats all others alike. Throws kUnsupported, with a counterexample where it has
// one.
CausalScores prove_causal(Prover& prover, const ir::Node& attention);

}  // namespace tilefuse::passes
