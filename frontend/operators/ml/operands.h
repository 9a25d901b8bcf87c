// The operands of ai.onnx.ml, whose models are lists in attributes and whose inputs are rows of features.
#pragma once

#include <span>
#include <vector>

#include "frontend/node_view.h"

namespace tilefuse::frontend {

// A list that is left out is empty.
template <class T>
std::vector<T> list_attribute(NodeView& node, std::string_view name) {
  return node.optional_attribute<std::vector<T>>(name).value_or(std::vector<T>());
}

void require_length(std::string_view name, size_t length, size_t wanted);

// The same for a list that must be of this length.
template <class T>
std::vector<T> list_attribute(NodeView& node, std::string_view name, size_t length) {
  std::vector<T> list = list_attribute<T>(node, name);
  require_length(name, list.size(), length);
  return list;
}

// The ids of a list of strings.
std::vector<int64_t> interned_attribute(NodeView& node, std::string_view name);

// The elements of a tensor, in row-major order.
std::vector<double> reals_in(const ir::Tensor& tensor);
// Those of a tensor attribute, if it is there.
std::vector<double> tensor_attribute(NodeView& node, std::string_view name);

// A copy of `elements`, which are laid out as a dense tensor of this type and shape.
ir::Tensor tensor_of(ElementType type, const ir::Extents& shape, const void* elements);
ir::Value* vector_of(NodeView& node, std::span<const float> elements);
ir::Value* vector_of(NodeView& node, std::span<const double> elements, ElementType type);
ir::Value* vector_of(NodeView& node, std::span<const int64_t> elements);
// The list `name` as a matrix of so many rows.
ir::Value* matrix_attribute(NodeView& node, std::string_view name, int64_t rows);

void require_numbers(const ir::Value* x);
// Input 0 as [rows, features] of this type. A vector is one row.
ir::Value* feature_rows(NodeView& node, ElementType type = ElementType::kFloat32);

// x · transpose(rows)
ir::Value* dot_with_rows(NodeView& node, ir::Value* x, ir::Value* rows);

}  // namespace tilefuse::frontend
