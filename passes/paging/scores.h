// What an attention's program makes of the product of one query and one key, once its mask is known there.
#pragma once

#include "passes/paging/element.h"

namespace tilefuse::passes {

// Reduces a program to one of input 0, given that its other inputs are known throughout the cell. One of them
// may be left unknown: that is a bias, and becomes input 1, of float32.
ir::Program specialize(Cells& cells, const ir::Program& program, const Registers::Input& known);

struct Score {
  const ir::Program& program;
  Range bias;
};

// Whether softmax gives a weight of 0 to a key whose score is `masked`, beside one whose score is `seen`, for
// all products of a magnitude up to `largest_product`. A finite mask cannot hide arbitrarily large ones.
bool hides_key(const Score& masked, const Score& seen, double largest_product);

}  // namespace tilefuse::passes
