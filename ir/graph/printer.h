#pragma once

#include <string>

#include "ir/graph/graph.h"

namespace tilefuse::ir {

// The graph as text, one node a line:
//
//   %0: float32[n, 8] = input 'x'
//   %1: float32[n, 4] = MatMul(epilogue=max($0, 0)) %0, constant float32[8, 4]  # 'mm', 'relu'
//   output 'y' = %1
std::string print(const Graph& graph);

}  // namespace tilefuse::ir
