#include "passes/quantization/quantize_weights.h"

#include <algorithm>
#include <ranges>

#include "ir/ops/elementwise.h"
#include "ir/ops/indexing.h"
#include "ir/ops/quantized.h"
#include "support/error.h"

namespace tilefuse::passes {

using ir::Node;
using ir::Value;

QuantizedWeights round_to_nearest(const Layer& layer, const WeightFormat& format) {
  const auto rounds_activations = [](const Node* reader) {
    const auto* matmul = reader->op().as<ir::MatMul>();
    return matmul && matmul->int8_activations;
  };
  // Against weights of fewer bits, the activations' rounding is too small an error for a rotation to matter.
  const bool gains_by_rotation =
      format.codes == ElementType::kInt8 && format.block_size % ir::MatMul::kIntegerStep == 0;
  QuantizedWeights all;
  for (const Weight& weight : layer.weights) {
    const bool rotates =
        gains_by_rotation && !weight.is_transposed && std::ranges::all_of(weight.readers, rounds_activations);
    all.push_back(
        with_context([&] { return ir::describe(weight.nodes()); },
                     [&] { return round_to_nearest(weight.matrices(), weight.shape(), format, rotates); }));
  }
  return all;
}

size_t QuantizedReaders::other_operand(const Node& reader, const Weight& weight) {
  return reader.op().as<ir::Gather>() || weight.is_transposed ? 1 : 0;
}

Value* QuantizedReaders::add(const Node& reader, Value* other, const Weight& weight,
                             const QuantizedWeight& quantized) {
  return reader.op().as<ir::Gather>() ? add_lookup(reader, other, quantized)
                                      : add_product(reader, other, weight.is_transposed, quantized);
}

Value* QuantizedReaders::add_product(const Node& reader, Value* other, bool is_left,
                                     const QuantizedWeight& quantized) {
  const QuantizedOperand weight = operand_of(quantized, other->element());
  if (is_left)
    return graph_.add(reader.op(), {weight.transposed(graph_).dequantize(graph_, reader.origins), other},
                      reader.origins);
  ir::Values inputs = reader.inputs();
  inputs[0] = other;
  if (!quantized.is_rotated) {
    inputs[1] = weight.dequantize(graph_, reader.origins);
    return graph_.add(reader.op(), inputs, reader.origins);
  }

  // A rotated weight means nothing without its matmul, so it is never a value of its own.
  MatMulNode matmul{
      *reader.op().as<ir::MatMul>(), {.parts = {other}}, weight, {inputs.begin() + 2, inputs.end()}};
  matmul.op.rotated = true;
  if (const std::optional<ir::Tensor>& scales = quantized.input_scales) {
    ir::Extents shape;
    while (shape.size() < other->rank()) shape.push_back(1);
    shape.back() = scales->count();
    matmul.a.encoding = {true, ir::Axes(other->rank(), ir::Encoding::kWhole), other->element()};
    matmul.a.encoding.block.back() = 1;
    matmul.a.parts.scale =
        constant({ir::TensorView::dense(scales->type, shape, scales->data), scales->owner});
  }
  return matmul.add_to(graph_, reader.origins);
}

Value* QuantizedReaders::add_lookup(const Node& reader, Value* indices, const QuantizedWeight& quantized) {
  const ElementType type = reader.output()->element();
  if (!quantized.is_rotated) {
    Value* table = operand_of(quantized, type).transposed(graph_).dequantize(graph_, reader.origins);
    return graph_.add(reader.op(), {table, indices}, reader.origins);
  }
  const QuantizedOperand table = operand_of(quantized, ElementType::kFloat32);
  ir::Values inputs = table.encoding.inputs(table.parts);
  inputs.insert(inputs.begin() + 1, indices);
  Value* rows = graph_.add(ir::Lookup{table.encoding, true}, inputs, reader.origins);
  if (quantized.input_scales)
    rows = graph_.add(ir::Elementwise{ir::Function::kMul}, {rows, constant(*quantized.input_scales)},
                      reader.origins);
  return type == rows->element()
             ? rows
             : graph_.add(ir::Elementwise{ir::Function::kCast, type}, {rows}, reader.origins);
}

QuantizedOperand QuantizedReaders::operand_of(const QuantizedWeight& quantized, ElementType decoded) {
  ir::Values inputs;
  for (const ir::Tensor& part : quantized.encoding.inputs(quantized.parts)) inputs.push_back(constant(part));
  QuantizedOperand operand{quantized.encoding,
                           quantized.encoding.parts<Value*>(inputs[0], std::span(inputs).subspan(1))};
  operand.encoding.decoded = decoded;
  return operand;
}

Value* QuantizedReaders::constant(const ir::Tensor& tensor) {
  Value*& value = constants_[{tensor.data, tensor.rank()}];
  return value ? value : value = graph_.add_constant(tensor);
}

void install(const Layer& layer, const QuantizedWeights& quantized, std::vector<QuantizedLayer>& report) {
  QuantizedReaders readers(*layer.graph);
  for (const auto [weight, codes] : std::views::zip(layer.weights, quantized)) {
    const ir::Extents shape = weight.is_transposed ? weight.stored.shape : weight.shape();
    report.push_back({weight.nodes().names(),
                      {shape.begin(), shape.end()},
                      ir::byte_count(weight.stored.type, shape),
                      codes.bytes(),
                      codes.relative_error,
                      std::string(codes.format),
                      codes.output_error});
    for (const Node* reader : weight.readers) {
      Value* other = reader->input(QuantizedReaders::other_operand(*reader, weight));
      layer.graph->replace(reader->output(), readers.add(*reader, other, weight, codes));
    }
  }
}

}  // namespace tilefuse::passes
