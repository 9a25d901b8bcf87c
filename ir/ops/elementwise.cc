#include "ir/ops/elementwise.h"

namespace tilefuse::ir {
namespace {

std::vector<ElementType> element_types(std::span<const Type> types) {
  std::vector<ElementType> elements;
  for (const Type& type : types) elements.push_back(type.element);
  return elements;
}

Shape broadcast_all(Inference& inference, std::span<const Type> types) {
  Shape shape;
  for (const Type& type : types) shape = inference.broadcast(shape, type.shape);
  return shape;
}

}  // namespace

Types Elementwise::infer(Inference& inference) const {
  const ElementType element = result_type(function, element_types(inference.inputs()), target);
  return {{element, broadcast_all(inference, inference.inputs())}};
}

void Elementwise::evaluate(const Evaluation& evaluation) const {
  const TensorView& output = evaluation.output();
  if (output.count() == 0) return;
  const size_t count = evaluation.inputs.size();
  std::array<TensorView, kMaxArity + 1> views;  // The inputs, and then the output.
  for (size_t i = 0; i < count; ++i) views[i] = evaluation.inputs[i].broadcast_to(output.shape);
  views[count] = output;
  coalesce_axes(std::span(views).first(count + 1), 0, 1);

  const Extents& shape = views[count].shape;
  std::array<Row, kMaxArity + 1> rows;
  // A batch at a time, since a Scalar is slow to copy just after it was written.
  std::array<Arguments, 32> arguments;
  std::array<Scalar, arguments.size()> results;
  for_each_index(shape.first(shape.size() - 1), [&](const Extents& index) {
    for (size_t i = 0; i <= count; ++i) rows[i] = {views[i], index};
    for (int64_t first = 0; first < shape.back(); first += std::ssize(results)) {
      const int64_t size = std::min(std::ssize(results), shape.back() - first);
      for (size_t i = 0; i < count; ++i) {
        for (int64_t j = 0; j < size; ++j) new (&arguments[j][i]) Scalar(rows[i].get(first + j));
      }
      for (int64_t j = 0; j < size; ++j) new (&results[j]) Scalar(ir::apply(function, arguments[j]));
      for (int64_t j = 0; j < size; ++j) rows[count].set(first + j, results[j]);
    }
  });
}

Types Map::infer(Inference& inference) const {
  const ElementType element = program.infer(element_types(inference.inputs()));
  return {{element, broadcast_all(inference, inference.inputs())}};
}

std::optional<Program> program_of(const Op& op, std::span<const Type> inputs) {
  if (const auto* map = op.as<Map>()) return map->program;
  if (const auto* single = op.as<Elementwise>()) {
    return Program::of(single->function, element_types(inputs), single->target);
  }
  return std::nullopt;
}

Type infer_epilogue(Inference& inference, const Program& epilogue, const Type& result,
                    std::span<const Type> sides) {
  Types inputs{result};
  inputs.insert(inputs.end(), sides.begin(), sides.end());
  return {epilogue.infer(element_types(inputs)), broadcast_all(inference, inputs)};
}

void evaluate_epilogue(const Program& epilogue, const TensorView& result, std::span<const TensorView> sides,
                       const TensorView& output) {
  std::vector<TensorView> inputs{result};
  inputs.insert(inputs.end(), sides.begin(), sides.end());
  epilogue.evaluate(inputs, output);
}

}  // namespace tilefuse::ir
