#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ir/element_type.h"
#include "ir/extents.h"
#include "ir/sizes/size.h"

namespace tilefuse::ir {

using Shape = std::vector<Size>;
using Axes = std::vector<int64_t>;

Size product(std::span<const Size> sizes);
Shape shape_of(const Extents& extents);
Extents evaluate(const Shape& shape, Bindings symbols);
// The shape, if every size in it is a constant.
std::optional<Extents> fixed(const Shape& shape);
std::string format_shape(const Shape& shape);

// One more than the highest symbol in it.
size_t symbol_count(const Shape& shape);

// 0, 1, ..., rank - 1
Axes all_axes(size_t rank);
bool is_permutation(const Axes& axes, size_t rank);

// What is known of a value before the run: always its element type and rank.
struct Type {
  ElementType element = ElementType::kFloat32;
  Shape shape;

  size_t rank() const { return shape.size(); }
  Size count() const { return product(shape); }
  Size bytes() const {
    return is_sub_byte(element) ? floor_div(count() * bits_of(element) + 7, 8) : count() * bytes_of(element);
  }

  friend bool operator==(const Type&, const Type&) = default;
};

using Types = std::vector<Type>;

// float32[batch, 384]
std::string format_as(const Type& type);

}  // namespace tilefuse::ir
