// What an attention's program makes of the product of one query and one key, once its mask is known there.
#pragma once

#include "passes/paging/element.h"

namespace tilefuse::passes {

// The program of input 0 alone, from one whose other inputs are known throughout the cell.
ir::Program specialize(Cells& cells, const ir::Program& program, const Registers::Input& known);

// Whether a key whose score is `masked` has a weight of 0 beside one whose score is `seen`. A finite mask
// does that only up to some size of the products.
bool hides_key(const ir::Program& masked, const ir::Program& seen, double largest_product);

}  // namespace tilefuse::passes
