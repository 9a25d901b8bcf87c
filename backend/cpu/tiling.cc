#include "backend/cpu/tiling.h"

#include <numeric>

namespace tilefuse::cpu {

Partition Partition::even(int64_t extent, int64_t largest, int64_t unit) {
  const int64_t whole = std::max<int64_t>(extent, 1);
  return {extent, round_up(ceil_div(whole, ceil_div(whole, std::max(largest, unit))), unit)};
}

Grid Grid::for_streaming(const ir::Extents& shape, bool keep_rows_whole) {
  constexpr int64_t kTileElements = 8192;  // A few microseconds of work.
  const int64_t width = shape.back();
  const Partition columns = Partition::even(width, keep_rows_whole ? width : kTileElements, kPanel);
  return {shape.first(shape.size() - 2),
          Partition::even(shape[shape.size() - 2], kTileElements / columns.piece), columns};
}

Grid::Cell Grid::operator[](int64_t index) const {
  const int64_t across = columns.count();
  const int64_t down = rows.count();
  return {ir::index_at(batch, index / across / down), rows[index / across % down], columns[index % across]};
}

Grid arrange_for_streaming(std::span<ir::TensorView> views) {
  const ir::Extents strides = views.front().strides;
  ir::Extents order = ir::Extents::zeros(strides.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int64_t axis) { return std::pair(-strides[axis], axis); });
  for (ir::TensorView& view : views) view = view.transposed(order);
  ir::coalesce_axes(views, 0, 2);

  const ir::Extents& shape = views.front().shape;
  const size_t row_axis = shape.size() - 2;
  const auto is_transposed = [&](const ir::TensorView& view) {
    return view.strides[row_axis] == 1 && view.strides.back() > 1;
  };
  if (shape[row_axis] < kPanel || std::ranges::none_of(views, is_transposed))
    return Grid::for_streaming(shape, /*keep_rows_whole=*/false);
  // Tiles that are nearly square use whole cache lines on both sides.
  return {shape.first(row_axis), Partition::even(shape[row_axis], 8 * kPanel, kPanel),
          Partition::even(shape.back(), 4 * kPanel, kPanel)};
}

Matrix matrix_at(const ir::TensorView& view, const ir::Extents& batch) {
  // A stride that is never taken may as well be the convenient one.
  const int64_t column_stride = view.shape.back() == 1 ? 1 : view.strides.back();
  const Matrix first{view.data,     view.type, bits_of(view.type), view.strides[view.rank() - 2],
                     column_stride, view.bit};
  return first.moved(view.offset_of(batch));
}

MatMulTiles choose_matmul_tiles(const MatMulShape& shape, const MicrokernelTraits& traits,
                                const runtime::Tuning& overrides, int threads) {
  const int64_t l2_elements = l2_cache_bytes() / traits.element_bytes;
  constexpr int64_t kStreamDepth = 1 << 15;  // A stream is best left unbroken.
  const int64_t deepest = traits.streams_b ? kStreamDepth : traits.cached_depth;
  const int64_t depth = Partition::even(shape.depth, deepest, traits.depth_unit).piece;
  // A stream passes 64 columns too quickly to repay setting up a tile, and its shares are equal anyway.
  constexpr int64_t kStreamWeights = 1 << 18;
  const int64_t stream_columns = std::clamp<int64_t>(kStreamWeights / depth, 64, 512);
  // Results are written fastest in long runs, and that matters the more, the shallower the product is.
  const bool has_room =
      traits.element_bytes == kFloatBytes && shape.columns >= 1024 && 128 * shape.depth <= l2_elements / 4;
  const int64_t widest = traits.converts_a || shape.depth <= kSumLength ? 256 : has_room ? 128 : 64;
  int64_t columns = Partition::even(shape.columns, widest, 64).piece;
  if (traits.streams_b && stream_columns > 64) {
    const int64_t pieces = round_up(ceil_div(shape.columns, stream_columns), threads);
    columns = std::max<int64_t>(padded(ceil_div(shape.columns, std::max<int64_t>(pieces, 1))), 64);
  }
  // If each thread can have rows of its own, they stay in its cache from one step to the next.
  constexpr int64_t kFewestOwnRows = 48;  // Fewer would not repay reading all of b on every thread.
  const int64_t own_rows = shape.rows / threads >= kFewestOwnRows && !traits.converts_b
                               ? ceil_div(shape.rows, threads)
                               : shape.rows;
  int64_t rows = Partition::even(own_rows, std::clamp<int64_t>(l2_elements / 2 / depth, 24,
                                                               traits.converts_b ? 288 : 144))
                     .piece;

  // Then smaller, until each thread has several tiles and the last to finish leaves the others idle only
  // briefly.
  // Less than a few microseconds would not repay waking a thread. Fetching a weight from memory takes as long
  // as several multiply-adds.
  constexpr int64_t kLeastWork = 1 << 17;
  constexpr int64_t kRowsPerFetch = 8;
  const int64_t wanted = threads == 1 ? 1 : (traits.streams_b ? 2 : 4) * threads;
  const auto tiles = [&] {
    return shape.batch * ceil_div(shape.rows, rows) * ceil_div(shape.columns, columns);
  };
  // Where both operands are converted, any cut repeats that work, so equal shares are enough.
  const auto has_enough_tiles = [&] {
    return tiles() >= wanted || (traits.converts_a && traits.converts_b && tiles() % threads == 0);
  };
  while (!has_enough_tiles() &&
         std::max(rows, kRowsPerFetch) * std::min(columns, shape.columns) * shape.depth >= 2 * kLeastWork) {
    if (columns > 64 || (rows < 48 && columns > kPanel)) {
      columns = padded(columns / 2);
    } else if (rows >= 12) {
      rows = ceil_div(rows, 2);
    } else {
      break;
    }
  }

  const auto pick = [](int64_t wanted_size, int64_t chosen, int64_t extent) {
    return std::clamp<int64_t>(extent, 1, wanted_size > 0 ? wanted_size : chosen);
  };
  return {pick(overrides.tile_rows, rows, shape.rows),
          padded(pick(overrides.tile_columns, columns, shape.columns)),
          pick(round_up(overrides.tile_depth, traits.depth_unit), depth, shape.depth)};
}

}  // namespace tilefuse::cpu
