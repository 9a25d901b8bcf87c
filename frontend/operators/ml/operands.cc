#include "frontend/operators/ml/operands.h"

#include "frontend/operators/common/subgraphs.h"
#include "ir/ops/matmul.h"

namespace tilefuse::frontend {

using ir::Value;

void require_length(std::string_view name, size_t length, size_t wanted) {
  if (length != wanted) fail(ErrorKind::kInvalidModel, "its {} has {} entries, not {}", name, length, wanted);
}

std::vector<int64_t> interned_attribute(NodeView& node, std::string_view name) {
  std::vector<int64_t> ids;
  for (const std::string& text : list_attribute<std::string>(node, name)) ids.push_back(node.intern(text));
  return ids;
}

std::vector<double> reals_in(const ir::Tensor& tensor) {
  std::vector<double> reals(tensor.count());
  ir::copy_elements(tensor, ir::TensorView::dense(ElementType::kFloat64, tensor.shape, reals.data()));
  return reals;
}

std::vector<double> tensor_attribute(NodeView& node, std::string_view name) {
  const auto stored = node.optional_attribute<StoredTensor>(name);
  return stored ? reals_in((*stored)()) : std::vector<double>();
}

ir::Tensor tensor_of(ElementType type, const ir::Extents& shape, const void* elements) {
  return ir::Tensor{ir::TensorView::dense(type, shape, elements)}.cast(type);
}

Value* vector_of(NodeView& node, std::span<const float> elements) {
  return node.constant(tensor_of(ElementType::kFloat32, {std::ssize(elements)}, elements.data()));
}

Value* vector_of(NodeView& node, std::span<const double> elements, ElementType type) {
  return node.constant(tensor_of(ElementType::kFloat64, {std::ssize(elements)}, elements.data()).cast(type));
}

Value* vector_of(NodeView& node, std::span<const int64_t> elements) {
  return node.constant(ir::Tensor::of_integers(elements));
}

Value* matrix_attribute(NodeView& node, std::string_view name, int64_t rows) {
  const auto elements = node.attribute<std::vector<float>>(name);
  const int64_t count = std::ssize(elements);
  if (rows < 1 || count == 0 || count % rows != 0)
    fail(ErrorKind::kInvalidModel, "its {} has {} entries, which do not make {} rows", name, count, rows);
  return node.constant(tensor_of(ElementType::kFloat32, {rows, count / rows}, elements.data()));
}

void require_numbers(const Value* x) {
  if (x->element() == ElementType::kBool)
    fail(ErrorKind::kInvalidModel, "{} does not hold numbers", x->type());
}

Value* feature_rows(NodeView& node, ElementType type) {
  Value* x = node.input(0);
  require_numbers(x);
  if (x->rank() != 1 && x->rank() != 2)
    fail(ErrorKind::kInvalidModel, "its input must be a matrix or a vector, not {}", x->type());
  return node.cast(x->rank() == 1 ? unsqueeze(node, x, 0) : x, type);
}

Value* dot_with_rows(NodeView& node, Value* x, Value* rows) {
  node.require_equal(x->shape()[1], rows->shape()[1], "its input has the wrong number of features");
  return node.add(ir::MatMul{}, {x, swap_axes(node, rows, 0, 1)});
}

}  // namespace tilefuse::frontend
