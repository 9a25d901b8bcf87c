// The rules by which a dequantization changes places with the node that reads it.
#pragma once

#include "passes/quantization/quantized_operand.h"

namespace tilefuse::passes {

// The input through which a dequantization could be moved past the producer of `value`, or null.
ir::Value* source_of(const ir::Value& value);

// Turns node(Dequantize(x)) into Dequantize(y), and gives y. A Dequantize must make the node's `source_of`
// input. If the two cannot change places, it gives nothing and adds no node.
std::optional<QuantizedOperand> move_past(ir::Graph& graph, const ir::Node& node);

}  // namespace tilefuse::passes
