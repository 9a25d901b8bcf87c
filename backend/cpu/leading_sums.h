// Most epilogues start by adding a bias or a residual. A product's inner loop can do that while its sums are
// still in registers, and if nothing else follows, write the result where it belongs.
#pragma once

#include <vector>

#include "ir/program.h"

namespace tilefuse::cpu {

struct LeadingSums {
  // Takes as many additions off the front of the epilogue as a Delivery holds.
  explicit LeadingSums(const ir::Program& epilogue);

  std::vector<int> addends;  // Positions among the epilogue's inputs, in the order in which they are added.
  ir::Program rest;          // With the same inputs, of which the first is now the sum.
};

}  // namespace tilefuse::cpu
