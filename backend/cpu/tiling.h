// How work is cut into tiles. No choice made here changes a result.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "backend/cpu/simd/primitives.h"
#include "ir/tensor.h"
#include "runtime/plan.h"

namespace tilefuse::cpu {

struct Range {
  int64_t begin;
  int64_t size;

  // One of `parts` nearly equal pieces.
  Range share(int64_t part, int64_t parts) const {
    const int64_t start = size * part / parts;
    return {begin + start, size * (part + 1) / parts - start};
  }
};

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

// What reading the operands costs a tile.
struct OperandCosts {
  // Operands that are not in the form that the inner loop reads are converted again by each tile.
  bool converts_a = false;
  bool converts_b = false;
  // A few rows read b just once, straight from memory.
  bool streams_b = false;
  // For integer arithmetic, the depth that cannot be divided.
  int64_t integer_group = 0;
};

struct MatMulTiles {
  int64_t rows;
  int64_t columns;
  int64_t depth;
};

MatMulTiles choose_matmul_tiles(const MatMulShape& shape, const OperandCosts& costs,
                                const runtime::Tuning& overrides, int threads);

}  // namespace tilefuse::cpu
