// Nodes with encoded operands, taken apart so that a pass can change them and put them together again.
#pragma once

#include <optional>

#include "ir/graph/graph.h"
#include "ir/ops/convolution.h"
#include "ir/ops/matmul.h"

namespace tilefuse::passes {

struct QuantizedOperand {
  ir::Encoding encoding;
  ir::QuantizedTensor<ir::Value*> parts;

  // What `value` is made from, if a Dequantize makes it.
  static std::optional<QuantizedOperand> of(const ir::Value* value);

  // An operand whose values equal its codes.
  static QuantizedOperand unscaled(ir::Graph& graph, ir::Value* codes, ElementType decoded);

  // The scale, and the zero point unless that is a scalar.
  std::vector<ir::Value**> block_parameters();
  // Of a matrix.
  QuantizedOperand transposed(ir::Graph& graph) const;
  ir::Value* dequantize(ir::Graph& graph, const ir::Origins& origins) const;

  friend bool operator==(const QuantizedOperand&, const QuantizedOperand&) = default;
};

// For a MatMul or a Conv.
template <class Op>
struct ProductNode {
  Op op;  // Its encodings give way to those of the operands.
  QuantizedOperand a;
  QuantizedOperand b;
  ir::Values sides;  // After any indices.

  static ProductNode of(const ir::Node& node);
  Op encoded_op() const;
  ir::Values inputs() const;
  ir::Value* add_to(ir::Graph& graph, const ir::Origins& origins) const;
};

using ConvNode = ProductNode<ir::Conv>;
using MatMulNode = ProductNode<ir::MatMul>;

}  // namespace tilefuse::passes
