// Puts quantized weights in the place of float ones.
#pragma once

#include <map>

#include "passes/quantization/layers.h"
#include "passes/quantization/quantized_operand.h"
#include "passes/quantization/quantizer.h"
#include "tilefuse/quantization.h"

namespace tilefuse::passes {

using QuantizedWeights = std::vector<QuantizedWeight>;  // One for each weight of a layer.

QuantizedWeights round_to_nearest(const Layer& layer, const WeightFormat& format);

// Adds to a graph the nodes that read quantized weights. Each tensor becomes one constant, however many read
// it.
class QuantizedReaders {
 public:
  explicit QuantizedReaders(ir::Graph& graph) : graph_(graph) {}

  // Does the work of one of a weight's readers, which may belong to another graph. `other` is its operand
  // besides the weight.
  ir::Value* add(const ir::Node& reader, ir::Value* other, const Weight& weight,
                 const QuantizedWeight& quantized);
  // The position of that operand.
  static size_t other_operand(const ir::Node& reader, const Weight& weight);

 private:
  ir::Value* add_product(const ir::Node& reader, ir::Value* other, bool is_left,
                         const QuantizedWeight& quantized);
  ir::Value* add_lookup(const ir::Node& reader, ir::Value* indices, const QuantizedWeight& quantized);
  QuantizedOperand operand_of(const QuantizedWeight& quantized, ElementType decoded);
  ir::Value* constant(const ir::Tensor& tensor);

  ir::Graph& graph_;
  std::map<std::pair<const std::byte*, size_t>, ir::Value*> constants_;  // By address and rank.
};

// Changes the layer's graph, and says what became of each weight.
void install(const Layer& layer, const QuantizedWeights& quantized, std::vector<QuantizedLayer>& report);

}  // namespace tilefuse::passes
