#pragma once

#include "backend/cuda/kernels/access.h"

namespace tilefuse::cuda {

// An operand with an ir::Encoding, read one value at a time. It takes any format, strides and blocks.
struct Coded {
  // Where a row starts in each tensor.
  struct Row {
    int64_t code = 0;
    int64_t scale = 0;
    int64_t zero_point = 0;
  };

  RowAxes axes;
  Access codes;
  Access scales;  // This and the next two have no data if they are missing.
  Access zero_points;
  Elements outer_scale;
  int64_t row_blocks[kMaxAxes];
  int64_t column_block;
  ElementType rounded;
  ElementType decoded;

  HOST_DEVICE Row locate(int64_t number) const {
    Row row;
    NO_UNROLL for (int axis = axes.rank - 1; axis >= 0; --axis) {
      const int64_t index = number % axes.sizes[axis];
      const int64_t block = index / row_blocks[axis];
      number /= axes.sizes[axis];
      row.code += index * codes.strides[axis];
      row.scale += block * scales.strides[axis];
      row.zero_point += block * zero_points.strides[axis];
    }
    return row;
  }

  HOST_DEVICE int64_t code_offset(const Row& row, int64_t column) const {
    return row.code + column * codes.step;
  }
  HOST_DEVICE float scale(const Row& row, int64_t column) const {
    return scales.get(row.scale + column / column_block * scales.step);
  }
  HOST_DEVICE double zero_point(const Row& row, int64_t column) const {
    if (!zero_points.data) return 0;
    const int64_t offset = row.zero_point + column / column_block * zero_points.step;
    return zero_points.format.real_of<double>(zero_points.code(offset));
  }

  HOST_DEVICE_APART double value(const Row& row, int64_t column) const {
    const auto code = codes.format.real_of<double>(codes.code(code_offset(row, column)));
    if (!scales.data) return code;
    const float factor = scale(row, column) * (outer_scale.data ? outer_scale.get(0) : 1);
    const double exact = (code - zero_point(row, column)) * factor;
    return decoded == ElementType::kInt32 ? exact
                                          : round_to(decoded, round_to(rounded, static_cast<float>(exact)));
  }

 private:
  static HOST_DEVICE float round_to(ElementType type, float value) {
    if (type == ElementType::kFloat32) return value;
    return type == ElementType::kFloat16 ? Float16::rounded(value) : Bfloat16::rounded(value);
  }
};

}  // namespace tilefuse::cuda
