#include "backend/cuda/steps/views.h"

#include <algorithm>
#include <ranges>

#include "ir/ops/rotary.h"

namespace tilefuse::cuda {
namespace {

static_assert(kMaxAxes >= ir::kMaxRank && kMaxInputs == ir::Program::kMaxInputs);

ir::TensorView with_two_axes(ir::TensorView view) {
  while (view.rank() < 2) view = with_axis(view, 0);
  return view;
}

}  // namespace

Format format_of(ElementType type) {
  using enum Format::Kind;
  const Format::Kind kind = is_float(type)                ? kReal
                            : ir::is_signed_integer(type) ? kSigned
                            : is_integer(type)            ? kUnsigned
                                                          : kBool;
  return {type, kind, static_cast<uint8_t>(bits_of(type))};
}

Elements elements_of(const ir::TensorView& view) { return {view.data, format_of(view.type), view.bit}; }

RowAxes row_axes_of(const ir::TensorView& view) {
  RowAxes axes{static_cast<int>(view.rank() - 1)};
  std::copy_n(view.shape.begin(), axes.rank, axes.sizes);
  return axes;
}

Access access_of(const ir::TensorView& view) {
  Access access{elements_of(view), view.strides.back()};
  std::copy_n(view.strides.begin(), view.rank() - 1, access.strides);
  return access;
}

IndexTable table_of(const ir::TensorView& view) {
  const ir::TensorView matrix = view.rank() == 1 ? with_axis(view, 1) : view;
  return {elements_of(view), matrix.shape[0], matrix.shape[1], matrix.strides[0], matrix.strides[1]};
}

Coded coded_of(const ir::Encoding& encoding, const ir::QuantizedTensor<ir::TensorView>& parts) {
  Views codes{with_two_axes(parts.codes)};
  if (!encoding.has_scale) merge_rows(codes);
  Coded coded{.axes = row_axes_of(codes[0]),
              .codes = access_of(codes[0]),
              .rounded = encoding.rounded,
              .decoded = encoding.decoded};
  const auto block = [&](int axis) {
    const int64_t extent =
        encoding.has_scale ? encoding.block_from_end(coded.axes.rank - axis) : ir::Encoding::kWhole;
    return extent == ir::Encoding::kWhole ? INT64_MAX : extent;
  };
  for (int axis = 0; axis < coded.axes.rank; ++axis) coded.row_blocks[axis] = block(axis);
  coded.column_block = block(coded.axes.rank);
  if (!encoding.has_scale) return coded;
  coded.scales = access_of(with_two_axes(parts.scale));
  if (encoding.has_zero_point) coded.zero_points = access_of(with_two_axes(parts.zero_point));
  if (encoding.has_outer_scale) coded.outer_scale = elements_of(parts.outer_scale);
  return coded;
}

int64_t row_count(const ir::TensorView& view) { return view.shape.first(view.rank() - 1).product(); }

ir::TensorView with_axis(ir::TensorView view, size_t axis, int64_t size) {
  for (const auto& [extents, value] : {std::pair(&view.shape, size), std::pair(&view.strides, int64_t{0})}) {
    extents->push_back(value);
    std::rotate(extents->begin() + axis, extents->end() - 1, extents->end());
  }
  return view;
}

ir::TensorView without_axis(ir::TensorView view, size_t axis) {
  for (ir::Extents* extents : {&view.shape, &view.strides}) {
    std::shift_left(extents->begin() + axis, extents->end(), 1);
    *extents = extents->first(extents->size() - 1);
  }
  return view;
}

ir::TensorView last_two_swapped(ir::TensorView view) {
  std::swap(view.shape.back(), view.shape[view.rank() - 2]);
  std::swap(view.strides.back(), view.strides[view.rank() - 2]);
  return view;
}

void merge_rows(Views& views) { ir::coalesce_axes(views, 1, 2); }

void merge_elements(Views& views) {
  ir::Axes order = ir::all_axes(views.front().rank());
  std::ranges::stable_sort(order, std::greater(), [&](int64_t axis) { return views.front().strides[axis]; });
  for (ir::TensorView& view : views) view = view.transposed(order);
  ir::coalesce_axes(views, 0, 2);
}

Operands operands_of(std::span<const ir::TensorView> views) {
  Operands operands{row_axes_of(views.front()), views.front().shape.back(), access_of(views.front())};
  std::ranges::transform(views.subspan(1), operands.inputs, access_of);
  return operands;
}

Formula epilogue_of(const Code& code, const ir::TensorView& output, const Views& sides,
                    std::span<ir::TensorView> others) {
  Views views{output, output};  // A kernel that works in place finds the op's own result there.
  for (const ir::TensorView& side : sides) views.push_back(side.broadcast_to(output.shape));
  for (const ir::TensorView& other : others) views.push_back(ir::broadcast_rows(other, output.shape));
  merge_rows(views);
  std::ranges::copy(std::span(views).last(others.size()), others.begin());
  return {operands_of(std::span(views).first(2 + sides.size())), code};
}

}  // namespace tilefuse::cuda
