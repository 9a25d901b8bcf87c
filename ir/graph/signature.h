#pragma once

#include <span>
#include <string>
#include <vector>

#include "ir/graph/inference.h"
#include "ir/tensor.h"

namespace tilefuse::ir {

struct Port {
  std::string name;
  Type type;
};

// What a graph or a plan takes and gives.
struct Signature {
  std::vector<std::string> symbols;  // By number: the inputs', then those that a run decides.
  std::vector<Port> inputs;          // Each size is a constant or a bare symbol.
  std::vector<Port> outputs;
  Checks checks;

  Size add_symbol(std::string name);

  size_t input_symbol_count() const;

  // Reads the value of the inputs' symbols from their shapes into `values`, and gives their number. Throws
  // kInvalidArgument, naming the input or the node, unless the inputs suit the model.
  size_t bind(std::span<const TensorView> tensors, std::span<int64_t> values) const;
  // The same for the results of a control op. The first `bound` symbols have their values already.
  size_t bind_results(std::span<const Type> types, std::span<const TensorView> tensors,
                      std::span<int64_t> values, size_t bound) const;
};

}  // namespace tilefuse::ir
