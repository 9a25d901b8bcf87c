#include "ir/type.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

namespace tilefuse::ir {

Size product(std::span<const Size> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), Size(1), std::multiplies());
}

Shape shape_of(const Extents& extents) { return {extents.begin(), extents.end()}; }

Extents evaluate(const Shape& shape, Bindings symbols) {
  Extents extents;
  for (const Size& size : shape) extents.push_back(size.evaluate(symbols));
  return extents;
}

std::optional<Extents> fixed(const Shape& shape) {
  if (!std::ranges::all_of(shape, [](const Size& size) { return size.constant().has_value(); })) {
    return std::nullopt;
  }
  return evaluate(shape, {});
}

std::string format_shape(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

size_t symbol_count(const Shape& shape) {
  size_t count = 0;
  for (const Size& size : shape) count = std::max(count, size.symbol_count());
  return count;
}

Axes all_axes(size_t rank) {
  Axes axes(rank);
  std::ranges::iota(axes, 0);
  return axes;
}

bool is_permutation(const Axes& axes, size_t rank) {
  return std::ranges::is_permutation(axes, all_axes(rank));
}

std::string format_as(const Type& type) {
  return fmt::format("{}{}", type.element, format_shape(type.shape));
}

}  // namespace tilefuse::ir
