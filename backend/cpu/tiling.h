// How work is cut into tiles. No choice made here changes a result.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>

#include "backend/cpu/caches.h"
#include "backend/cpu/simd/instruction_set.h"
#include "ir/tensor.h"
#include "runtime/plan.h"
#include "support/range.h"

namespace tilefuse::cpu {

// The positions that two ranges share.
inline Range overlap(Range a, Range b) {
  const int64_t begin = std::max(a.begin, b.begin);
  return {begin, std::max<int64_t>(std::min(a.begin + a.size, b.begin + b.size) - begin, 0)};
}

// An axis cut into pieces of one size, of which the last may be short.
struct Partition {
  int64_t extent = 0;
  int64_t piece = 1;

  // Pieces of at most about `largest`, as nearly equal as a multiple of `unit` allows.
  static Partition even(int64_t extent, int64_t largest, int64_t unit = 1);

  int64_t count() const { return ceil_div(extent, piece); }
  Range operator[](int64_t index) const { return {index * piece, std::min(piece, extent - index * piece)}; }
};

// A batch of matrices, each cut into rectangles. Consecutive tiles lie side by side in a row.
struct Grid {
  struct Cell {
    ir::Extents batch;
    Range rows;
    Range columns;
  };

  ir::Extents batch;
  Partition rows;
  Partition columns;

  // For a step that does little with each element: tiles just large enough to be worth handing out.
  static Grid for_streaming(const ir::Extents& shape, bool keep_rows_whole);

  int64_t count() const { return batch.product() * rows.count() * columns.count(); }
  Cell operator[](int64_t index) const;
};

// For a step that streams through views of one shape: puts their axes in the order in which the first lies in
// memory, joins those that it can, and gives the tiles.
Grid arrange_for_streaming(std::span<ir::TensorView> views);

// The last two axes of `view` at one index of the others.
Matrix matrix_at(const ir::TensorView& view, const ir::Extents& batch);
inline Matrix matrix_at(const ir::TensorView& view, const Grid::Cell& cell) {
  return matrix_at(view, cell.batch).at(cell.rows.begin, cell.columns.begin);
}

struct MatMulShape {
  int64_t batch;
  int64_t rows;
  int64_t columns;
  int64_t depth;
};

// What a microkernel, once bound, asks of the tiles and blocks that it is given.
struct MicrokernelTraits {
  int64_t row_unit;         // Strips of rows are best a multiple of this.
  int64_t split_unit;       // K may be split among tiles at multiples of this,
  int64_t depth_unit;       // and a tile's part of it into blocks at multiples of this.
  int64_t cached_depth;     // The deepest block that its caches hold.
  int64_t element_bytes;    // Of the rows of a, as its inner loop reads them.
  int64_t strip_rows = 48;  // Of a convolution.
  // Operands that are not in the form that the inner loop reads are converted again by each tile.
  bool converts_a = false;
  bool converts_b = false;
  // A few rows read b just once, straight from memory.
  bool streams_b = false;
  bool takes_post_ops = true;
  bool places_rows = false;  // Each row of a goes to the workspace first, where all tiles read it.
  std::string_view label;    // For `inspect`.
};

struct MatMulTiles {
  int64_t rows;
  int64_t columns;
  int64_t depth;
};

MatMulTiles choose_matmul_tiles(const MatMulShape& shape, const MicrokernelTraits& traits,
                                const runtime::Tuning& overrides, int threads);

}  // namespace tilefuse::cpu
