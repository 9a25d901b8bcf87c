#pragma once

#include <span>
#include <string>
#include <vector>

#include "ir/inference.h"
#include "ir/tensor.h"

namespace tilefuse::ir {

struct Port {
  std::string name;
  Type type;
};

// What a graph or a plan takes and gives.
struct Signature {
  std::vector<std::string> symbols;  // By number.
  std::vector<Port> inputs;          // Each size is a constant or a bare symbol.
  std::vector<Port> outputs;
  Checks checks;

  Size add_symbol(std::string name);

  // Reads the value of each symbol from the inputs' shapes into `values`. Throws kInvalidArgument,
  // naming the input or the node, unless the inputs suit the model.
  void bind(std::span<const TensorView> tensors, std::span<int64_t> values) const;
};

}  // namespace tilefuse::ir
