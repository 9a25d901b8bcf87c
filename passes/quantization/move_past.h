// The rules by which a dequantization changes places with the node that reads it.
#pragma once

#include "passes/quantization/quantized_operand.h"

namespace tilefuse::passes {

// The input through which a dequantization could be moved past the producer of `value`, or null.
ir::Value* source_of(const ir::Value& value);

// What gives the result of `node` when it is dequantized, given that a Dequantize makes the node's source.
// Where there is no such thing, no node is added.
std::optional<QuantizedOperand> move_past(ir::Graph& graph, const ir::Node& node);

}  // namespace tilefuse::passes
