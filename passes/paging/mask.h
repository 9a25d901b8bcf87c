#pragma once

#include "passes/paging/bias.h"

namespace tilefuse::passes {

// What an attention does with its scores, once its mask is taken out.
struct CausalScores {
  ir::Program program;
  int64_t window = 0;
  std::optional<Bias> bias = std::nullopt;
};

// Proves that in every step and for every head, the attention's mask hides just the keys after each query and
// those before a window, and treats all others alike, but for a bias by position. Throws Unpageable, with a
// counterexample where it has one.
CausalScores prove_causal(Prover& prover, const ir::Node& attention, const Paging& paging);

// The same for one that must treat all its keys alike.
CausalScores prove_unmasked(Prover& prover, const ir::Node& attention);

}  // namespace tilefuse::passes
