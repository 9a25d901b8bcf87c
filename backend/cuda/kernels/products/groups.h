// A product with a stack of matrices, such as a model's experts, is one launch: its rows are first sorted by
// the matrix that they pick, and each tile then holds the rows of one matrix.
#pragma once

#include "backend/cuda/kernels/access.h"
#include "backend/cuda/kernels/fault.h"

namespace tilefuse::cuda {

struct RowGroups {
  struct Tile {
    int matrix;
    int first_row;
    int rows;  // 0 for a tile that this run does not need.
  };

  int matrices;  // 0 if there is no stack.
  Tile* tiles;
  int* sources;  // For each sorted row, that of the activations,
  int* places;   // and that of the result.
};

// A counting sort, in one block. Neither the order of the matrices nor that of a matrix's rows is fixed, and
// no result depends on them.
struct GroupRows {
  static constexpr int kMostMatrices = 8192;

  RowGroups groups;
  int rows;
  int tile_rows;
  int tile_count;
  RowAxes axes;
  Access indices;
  Access sources;  // It has no data. Its offsets are the activations' rows.
  FaultReporter faults;

  int shared_bytes() const { return (kTotals + groups.matrices) * static_cast<int>(sizeof(int)); }

  HOST_DEVICE void operator()(const Thread& thread) const {
    int* const totals = &at<int>(thread.shared);
    int* const counters =
        totals + kTotals;  // Each counts a matrix's rows, and then gives the next its place.
    for (int i = thread.index; i < kTotals + groups.matrices; i += thread.count) totals[i] = 0;
    sync_block();
    for (int row = thread.index; row < rows; row += thread.count) fetch_add(counters + matrix_of(row), 1);
    sync_block();
    for (int matrix = thread.index; matrix < groups.matrices; matrix += thread.count) {
      if (counters[matrix] > 0) counters[matrix] = add_tiles(matrix, counters[matrix], totals);
    }
    sync_block();
    for (int row = thread.index; row < rows; row += thread.count) {
      const int sorted = fetch_add(counters + matrix_of(row), 1);
      groups.sources[sorted] = static_cast<int>(sources.offset(axes, row));
      groups.places[sorted] = row;
    }
    for (int tile = totals[kTiles] + thread.index; tile < tile_count; tile += thread.count)
      groups.tiles[tile] = {};
  }

 private:
  enum Total { kRows, kTiles, kTotals };

  HOST_DEVICE int64_t matrix_of(int row) const {
    return faults.resolve(indices.integer(indices.offset(axes, row)), groups.matrices);
  }

  // Gives the matrix's first row.
  HOST_DEVICE int add_tiles(int matrix, int count, int* totals) const {
    const int first = fetch_add(totals + kRows, count);
    int tile = fetch_add(totals + kTiles, (count + tile_rows - 1) / tile_rows);
    for (int done = 0; done < count; done += tile_rows)
      groups.tiles[tile++] = {matrix, first + done, smaller(tile_rows, count - done)};
    return first;
  }
};

}  // namespace tilefuse::cuda
