#include "api/input_shapes.h"

#include <algorithm>
#include <optional>
#include <ranges>

#include "ir/extents.h"
#include "ir/model_info.h"

namespace tilefuse::api {
namespace {

using Shape = std::vector<Dim>;

// The sizes that each name has stood for so far.
using Meanings = std::map<std::string, std::vector<int64_t>>;

Shape tensor_shape(const ValueInfo& input, std::span<const int64_t> sizes, Meanings& meanings) {
  Shape shape = input.shape.value_or(Shape(sizes.size()));
  for (auto [axis, size] : std::views::zip(shape, sizes)) {
    auto* name = std::get_if<std::string>(&axis);
    if (!name) continue;
    std::vector<int64_t>& known = meanings[*name];
    if (!std::ranges::contains(known, size)) known.push_back(size);
    name->append(std::ranges::find(known, size) - known.begin(), '\'');
  }
  return shape;
}

// Nothing holds a sequence's items to their declared shape.
std::optional<Shape> item_shape(const ValueInfo& input, const Tensor& index) {
  if (index.type() != ElementType::kInt64) return input.shape;
  std::optional<Shape> shape;
  for (const auto row : index.elements<int64_t>() | std::views::chunk(kSequenceIndexWidth)) {
    if (row.size() < kSequenceIndexWidth || static_cast<size_t>(row[1]) > ir::kMaxRank) return input.shape;
    const auto rank = static_cast<size_t>(row[1]);
    if (!shape) shape = input.shape && input.shape->size() == rank ? *input.shape : Shape(rank);
    if (shape->size() != rank) return input.shape;
    for (auto [axis, size] : std::views::zip(*shape, row | std::views::drop(2))) {
      if (std::holds_alternative<int64_t>(axis) && axis != Dim(size)) axis = Dim();
    }
  }
  // With no item, any rank is as good as another.
  return shape ? shape : input.shape.value_or(Shape(1));
}

}  // namespace

InputShapes shapes_to_admit(std::span<const ValueInfo> inputs, std::span<const Tensor> tensors) {
  InputShapes shapes;
  Meanings meanings;
  for (const ValueInfo& input : inputs) {
    const size_t count = ir::ports_of({&input, 1}).size();
    if (count > tensors.size()) break;
    const std::optional<Shape> shape = count == 1 ? tensor_shape(input, tensors.front().shape(), meanings)
                                                  : item_shape(input, tensors[count - 1]);
    if (shape && shape != input.shape) shapes[input.name] = *shape;
    tensors = tensors.subspan(count);
  }
  return shapes;
}

}  // namespace tilefuse::api
