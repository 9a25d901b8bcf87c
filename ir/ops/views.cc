#include "ir/ops/views.h"

#include <fmt/format.h>

#include "support/error.h"
#include "support/text.h"

namespace tilefuse::ir {
namespace {

// Neighbouring axes that one stride walks through.
struct Run {
  Size size;
  Size stride;
};

// From the outermost to the innermost.
std::vector<Run> runs_of(const Shape& shape, const Layout& layout) {
  std::vector<Run> runs;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    if (!runs.empty() && runs.back().stride == layout.strides[axis] * shape[axis]) {
      runs.back() = {runs.back().size * shape[axis], layout.strides[axis]};
    } else {
      runs.push_back({shape[axis], layout.strides[axis]});
    }
  }
  return runs;
}

std::vector<Size> permuted(const std::vector<Size>& sizes, const Axes& permutation) {
  std::vector<Size> result;
  for (const int64_t axis : permutation) result.push_back(sizes[axis]);
  return result;
}

}  // namespace

Types Reshape::infer(Inference& inference) const {
  const Type& input = inference.only_input();
  if (const auto extents = fixed(shape)) byte_count(input.element, *extents);
  if (input.count() != product(shape)) {
    inference.require_equal(input.count(), product(shape),
                            fmt::format("{} and {} differ in their number of elements",
                                        format_shape(input.shape), format_shape(shape)));
  }
  return {{input.element, shape}};
}

void Reshape::evaluate(const Evaluation& evaluation) const {
  const TensorView& input = evaluation.inputs[0];
  const TensorView& output = evaluation.output();
  if (output.is_dense())
    return copy_elements(input,
                         {input.type, input.shape, row_major_strides(input.shape), output.data, output.bit});
  int64_t position = 0;
  for_each_index(input.shape, [&](const Extents& index) {
    output.set(index_at(output.shape, position++), input.get(index));
  });
}

std::optional<Layout> Reshape::view(const Type& input, const Layout& layout) const {
  // The new axes must divide up the runs, and never straddle two of them.
  std::vector<Run> runs = runs_of(input.shape, layout);
  if (runs.empty()) runs.push_back({1, 1});
  Layout result{layout.offset, std::vector<Size>(shape.size())};
  Size covered = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    result.strides[axis] = runs.back().stride * covered;
    covered = covered * shape[axis];
    if (runs.size() > 1 && covered == runs.back().size) {
      runs.pop_back();
      covered = 1;
    }
  }
  // The outermost run takes whatever is left: the element counts are checked to agree.
  return runs.size() == 1 ? std::optional(result) : std::nullopt;
}

Types Transpose::infer(Inference& inference) const {
  const Type& input = inference.only_input();
  if (!is_permutation(permutation, input.rank())) {
    fail(ErrorKind::kInvalidModel, "{} is no permutation of the axes of {}", format_list(permutation), input);
  }
  return {{input.element, permuted(input.shape, permutation)}};
}

void Transpose::evaluate(const Evaluation& evaluation) const {
  copy_elements(evaluation.inputs[0].transposed(permutation), evaluation.output());
}

std::optional<Layout> Transpose::view(const Type& /*input*/, const Layout& layout) const {
  return Layout{layout.offset, permuted(layout.strides, permutation)};
}

Types Slice::infer(Inference& inference) const {
  Type output = inference.only_input();
  check_axis(axis, output);
  const Size nonempty = min(count, 1);  // An empty slice may start anywhere.
  for (const Size& position : {start, start + (count - 1) * step}) {
    inference.require_at_most(0, nonempty * position, "a slice starts before its axis");
    inference.require_at_most(nonempty * (position + 1), output.shape[axis], "a slice runs past its axis");
  }
  output.shape[axis] = count;
  return {output};
}

void Slice::evaluate(const Evaluation& evaluation) const {
  const TensorView& output = evaluation.output();
  if (output.count() == 0) return;
  TensorView part =
      evaluation.inputs[0].narrowed(axis, start.evaluate(evaluation.symbols), output.shape[axis]);
  if (output.shape[axis] > 1) part.strides[axis] *= step;
  copy_elements(part, output);
}

std::optional<Layout> Slice::view(const Type& /*input*/, const Layout& layout) const {
  Layout result{layout.offset + start * layout.strides[axis], layout.strides};
  result.strides[axis] = layout.strides[axis] * step;
  return result;
}

Types Broadcast::infer(Inference& inference) const {
  const Type& input = inference.only_input();
  return {{input.element, inference.broadcast(input.shape, shape)}};
}

void Broadcast::evaluate(const Evaluation& evaluation) const {
  copy_elements(evaluation.inputs[0].broadcast_to(evaluation.output().shape), evaluation.output());
}

std::optional<Layout> Broadcast::view(const Type& input, const Layout& layout) const {
  Layout result{layout.offset, std::vector<Size>(std::max(input.rank(), shape.size()))};
  for (size_t back = 1; back <= input.rank(); ++back) {
    const Size& size = input.shape[input.rank() - back];
    const bool unchanged = back > shape.size() || broadcast(size, shape[shape.size() - back]) == size;
    // Otherwise the stride must vanish in just those runs where the size is 1.
    const Size moves = unchanged ? 1 : min(max(size - 1, 0), 1);
    result.strides[result.strides.size() - back] = layout.strides[input.rank() - back] * moves;
  }
  return result;
}

Types Reinterpret::infer(Inference& inference) const {
  Type output = inference.only_input();
  if (bits_of(output.element) == bits_of(codes)) return {{codes, output.shape}};
  if (output.element != ElementType::kUint8 || !is_sub_byte(codes) || output.rank() == 0) {
    fail(ErrorKind::kInvalidModel, "{} cannot be read as codes of {}, which are stored as uint8", output,
         codes);
  }
  output.element = codes;
  output.shape.back() = output.shape.back() * (8 / bits_of(codes));
  return {output};
}

void Reinterpret::evaluate(const Evaluation& evaluation) const {
  const Tensor dense = Tensor{evaluation.inputs[0]}.cast(evaluation.inputs[0].type);
  copy_elements(TensorView::dense(codes, evaluation.output().shape, dense.data), evaluation.output());
}

std::optional<Layout> Reinterpret::view(const Type& input, const Layout& layout) const {
  if (bits_of(input.element) == bits_of(codes)) return layout;
  if (layout.strides.back() != 1 && input.shape.back() != 1) return std::nullopt;
  const int64_t per_byte = 8 / bits_of(codes);
  Layout result{layout.offset * per_byte, layout.strides};
  for (Size& stride : result.strides) stride = stride * per_byte;
  result.strides.back() = 1;
  return result;
}

}  // namespace tilefuse::ir
