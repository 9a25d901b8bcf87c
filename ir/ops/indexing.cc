#include "ir/ops/indexing.h"

#include <fmt/format.h>

#include "support/error.h"

namespace tilefuse::ir {
namespace {

struct GatherInputs {
  Type data;
  Type indices;
};

GatherInputs gather_inputs(const Inference& inference) {
  const std::span<const Type> inputs = inference.inputs(2);
  if (!is_integer(inputs[1].element)) {
    fail(ErrorKind::kInvalidModel, "the indices are {}, not integers", inputs[1].element);
  }
  return {inputs[0], inputs[1]};
}

template <class Sequence, class Part>
void append(Sequence& sequence, const Part& part, size_t begin, size_t end) {
  for (size_t i = begin; i < end; ++i) sequence.push_back(part[i]);
}

// Where in the data an element of a GatherNd's result lies.
Extents place_in(const TensorView& data, const TensorView& indices, const Extents& index, size_t batch_axes) {
  const size_t tuple_axes = indices.rank() - 1;
  Extents place = index.first(batch_axes);
  Extents which = index.first(tuple_axes);
  for (which.push_back(0); which.back() < indices.shape.back(); ++which.back())
    place.push_back(resolve_index(indices.get(which), data.shape[place.size()]));
  append(place, index, tuple_axes, index.size());
  return place;
}

}  // namespace

void refuse_index(Integer index, int64_t size) {
  fail(ErrorKind::kInvalidArgument, "index {} is out of range for an axis of size {}", index, size);
}

int64_t resolve_index(Scalar index, int64_t size) {
  const Integer position = index.as_integer();
  if (position < -size || position >= size) refuse_index(position, size);
  return static_cast<int64_t>(position < 0 ? position + size : position);
}

Types Concat::infer(Inference& inference) const {
  Type output = inference.inputs_at_least(1).front();
  check_axis(axis, output);
  Shape lengths{output.shape[axis]};
  for (const Type& part : inference.inputs().subspan(1)) {
    const std::string complaint =
        fmt::format("{} and {} cannot be joined along axis {}", inference.inputs()[0], part, axis);
    if (part.element != output.element || part.rank() != output.rank())
      fail(ErrorKind::kInvalidModel, "{}", complaint);
    for (int64_t i = 0; i < std::ssize(part.shape); ++i) {
      if (i == axis) {
        lengths.push_back(part.shape[i]);
      } else {
        inference.require_equal(output.shape[i], part.shape[i], complaint);
        if (part.shape[i].constant()) output.shape[i] = part.shape[i];
      }
    }
  }
  output.shape[axis] = sum(lengths);
  return {output};
}

bool Gather::map_axis(AxisMap& map) const {
  const auto index_axes = std::ssize(map.input(1).shape);
  if (map.axis() < axis) return map.link(0, map.axis());
  return map.axis() < axis + index_axes ? map.link(1, map.axis() - axis)
                                        : map.link(0, map.axis() - index_axes + 1);
}

bool GatherNd::map_axis(AxisMap& map) const {
  if (map.axis() >= std::ssize(map.input(1).shape) - 1)
    return map.link(0, map.input(0).rank() - 1 - map.from_end());
  return map.link(1, map.axis()) && (map.axis() >= batch_axes || map.link(0, map.axis()));
}

void Concat::evaluate(const Evaluation& evaluation) const {
  int64_t start = 0;
  for (const TensorView& part : evaluation.inputs) {
    copy_elements(part, evaluation.output().narrowed(axis, start, part.shape[axis]));
    start += part.shape[axis];
  }
}

Types Gather::infer(Inference& inference) const {
  const auto [data, indices] = gather_inputs(inference);
  check_axis(axis, data);
  Shape shape;
  append(shape, data.shape, 0, axis);
  append(shape, indices.shape, 0, indices.rank());
  append(shape, data.shape, axis + 1, data.rank());
  return {{data.element, shape}};
}

void Gather::evaluate(const Evaluation& evaluation) const {
  const TensorView& data = evaluation.inputs[0];
  const TensorView& indices = evaluation.inputs[1];
  for_each_index(evaluation.output().shape, [&](const Extents& index) {
    Extents which;
    append(which, index, axis, axis + indices.rank());
    Extents source = index.first(axis);
    source.push_back(resolve_index(indices.get(which), data.shape[axis]));
    append(source, index, axis + indices.rank(), index.size());
    evaluation.output().set(index, data.get(source));
  });
}

Types GatherElements::infer(Inference& inference) const {
  const auto [data, indices] = gather_inputs(inference);
  check_axis(axis, data);
  if (indices.rank() != data.rank())
    fail(ErrorKind::kInvalidModel, "{} and {} differ in rank", data, indices);
  for (int64_t i = 0; i < std::ssize(data.shape); ++i) {
    if (i != axis)
      inference.require_at_most(indices.shape[i], data.shape[i], "the indices are larger than the data");
  }
  return {{data.element, indices.shape}};
}

void GatherElements::evaluate(const Evaluation& evaluation) const {
  const TensorView& data = evaluation.inputs[0];
  for_each_index(evaluation.output().shape, [&](const Extents& index) {
    Extents source = index;
    source[axis] = resolve_index(evaluation.inputs[1].get(index), data.shape[axis]);
    evaluation.output().set(index, data.get(source));
  });
}

Types GatherNd::infer(Inference& inference) const {
  const auto [data, indices] = gather_inputs(inference);
  check_axis(batch_axes, indices);
  const std::optional<int64_t> depth = indices.shape.back().constant();
  if (!depth)
    fail(ErrorKind::kUnsupported, "the last axis of the indices, {}, must have a fixed size", indices);
  if (*depth > std::ssize(data.shape) - batch_axes) {
    fail(ErrorKind::kInvalidModel, "the indices, {}, name more axes than {} has", indices, data);
  }
  for (int64_t i = 0; i < batch_axes; ++i) {
    inference.require_equal(data.shape[i], indices.shape[i],
                            "the batch axes of the data and the indices differ");
  }
  Shape shape;
  append(shape, indices.shape, 0, indices.rank() - 1);
  append(shape, data.shape, batch_axes + *depth, data.rank());
  return {{data.element, shape}};
}

void GatherNd::evaluate(const Evaluation& evaluation) const {
  const TensorView& data = evaluation.inputs[0];
  for_each_index(evaluation.output().shape, [&](const Extents& index) {
    evaluation.output().set(index, data.get(place_in(data, evaluation.inputs[1], index, batch_axes)));
  });
}

Types ScatterNd::infer(Inference& inference) const {
  const std::span<const Type> inputs = inference.inputs(3);
  Inference gathering = inference.with_inputs(inputs.first(2));
  const Type wanted = GatherNd().infer(gathering).front();
  const Type& updates = inputs[2];
  const std::string complaint = fmt::format("its updates are {}, but must be {}", updates, wanted);
  const std::array elements{wanted.element, wanted.element};
  if (updates.element != wanted.element || updates.rank() != wanted.rank() ||
      (combine != Function::kCast && result_type(combine, elements, wanted.element) != wanted.element))
    fail(ErrorKind::kInvalidModel, "{}", complaint);
  for (size_t axis = 0; axis < wanted.rank(); ++axis)
    inference.require_equal(updates.shape[axis], wanted.shape[axis], complaint);
  return {inputs[0]};
}

void ScatterNd::evaluate(const Evaluation& evaluation) const {
  const TensorView& output = evaluation.output();
  const TensorView& updates = evaluation.inputs[2];
  copy_elements(evaluation.inputs[0], output);
  for_each_index(updates.shape, [&](const Extents& index) {
    const Extents place = place_in(output, evaluation.inputs[1], index, 0);
    output.set(place, combine == Function::kCast
                          ? updates.get(index)
                          : ir::apply(combine, {output.get(place), updates.get(index)}));
  });
}

}  // namespace tilefuse::ir
