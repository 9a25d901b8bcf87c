#pragma once

#include "ir/graph/op.h"

namespace tilefuse::ir {

// A matrix S for each sequence and head, which each token in turn writes to and reads:
//
//   S = decay * S                     a factor for each row
//   u = value                         or, with rates, the delta rule: u = rate * (value - key · S)
//   S = S + key ⊗ u
//   output = query · S                for each query of the head's group
//
// Its results are the outputs, as [batch, tokens, heads, group, v], and the last state.
struct LinearAttention {
  static constexpr std::string_view kName = "LinearAttention";
  enum Input : size_t {
    kState,    // [batch, heads, k, v]
    kQueries,  // [batch, tokens, heads, group, k]
    kKeys,     // [batch, tokens, heads, k]
    kValues,   // [batch, tokens, heads, v]
    kDecays,   // [batch, tokens, heads, k]
    kRates,    // [batch, tokens, heads], or omitted.
  };

  static Types infer(Inference& inference);
  static void evaluate(const Evaluation& evaluation);
};

}  // namespace tilefuse::ir
