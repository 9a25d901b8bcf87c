#include "ir/quantization.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "support/error.h"
#include "support/text.h"

namespace tilefuse::ir {

Shape blocks_of(const Shape& codes, const Axes& block) {
  Shape shape;
  for (size_t axis = 0; axis < codes.size(); ++axis) {
    shape.push_back(
        block[axis] == Encoding::kWhole ? 1 : floor_div(codes[axis] + (block[axis] - 1), block[axis]));
  }
  return shape;
}

void rotate_blocks(float* values, int64_t count, int64_t stride, float factor) {
  std::array<float, kRotationBlock> block;
  for (; count >= kRotationBlock; count -= kRotationBlock, values += kRotationBlock * stride) {
    for (int64_t i = 0; i < kRotationBlock; ++i) block[i] = values[i * stride] * factor;
    for (int64_t distance = 1; distance < kRotationBlock; distance *= 2) {
      for (int64_t i = 0; i < kRotationBlock; ++i) {
        if ((i & distance) != 0) continue;
        const float difference = block[i] - block[i + distance];
        block[i] += block[i + distance];
        block[i + distance] = difference;
      }
    }
    for (int64_t i = 0; i < kRotationBlock; ++i) values[i * stride] = block[i];
  }
}

Type Encoding::infer(Inference& inference, const QuantizedTensor<Type>& all) const {
  const auto& [codes, scale, zero_point, outer_scale] = all;
  if (!has_scale) return codes;
  const auto is_extent = [](int64_t extent) { return extent >= 0 && extent <= kMaxTensorBytes; };
  if (block.size() != codes.rank() || !std::ranges::all_of(block, is_extent)) {
    fail(ErrorKind::kInvalidModel, "{} cannot be cut into blocks of {}", codes, format_list(block));
  }
  for (const ElementType type : {codes.element, scale.element, zero_point.element, outer_scale.element}) {
    if (type == ElementType::kBool || bits_of(type) > 32)
      fail(ErrorKind::kInvalidModel, "it does not take {}", type);
  }
  if ((decoded != ElementType::kInt32 && !is_float32_or_half(decoded)) || !is_float32_or_half(rounded)) {
    fail(ErrorKind::kUnsupported, "it cannot give {}", decoded);
  }

  const Shape blocks = blocks_of(codes.shape, block);
  const auto require_one_for_each_block = [&](std::string_view role, const Type& parameter) {
    const std::string complaint =
        fmt::format("the {} is {}, but {} in blocks of {} needs {}", role, format_shape(parameter.shape),
                    codes, format_list(block), format_shape(blocks));
    if (parameter.rank() != blocks.size()) fail(ErrorKind::kInvalidModel, "{}", complaint);
    for (size_t axis = 0; axis < blocks.size(); ++axis)
      inference.require_equal(parameter.shape[axis], blocks[axis], complaint);
  };
  require_one_for_each_block("scale", scale);
  if (zero_point.rank() > 0) require_one_for_each_block("zero point", zero_point);
  if (outer_scale.rank() > 0)
    fail(ErrorKind::kInvalidModel, "the outer scale is {}, not a scalar", outer_scale);
  return {decoded, codes.shape};
}

void Encoding::decode(const QuantizedTensor<TensorView>& all, const TensorView& values) const {
  const double outer = has_outer_scale ? all.outer_scale.get({}).as_real() : 1;
  Extents at = Extents::zeros(block.size());
  for_each_index(values.shape, [&](const Extents& index) {
    for (size_t axis = 0; axis < at.size(); ++axis)
      at[axis] = block[axis] == kWhole ? 0 : index[axis] / block[axis];
    const double zero = has_zero_point ? all.zero_point.get(at.first(all.zero_point.rank())).as_real() : 0;
    const auto scale = static_cast<float>(all.scale.get(at).as_real() * outer);
    values.set(index, Scalar::real((all.codes.get(index).as_real() - zero) * scale).cast(rounded));
  });
}

Tensor Encoding::values(const QuantizedTensor<TensorView>& all) const {
  if (!has_scale) return {all.codes};
  Tensor result = Tensor::allocate(decoded, all.codes.shape);
  decode(all, result);
  return result;
}

}  // namespace tilefuse::ir
