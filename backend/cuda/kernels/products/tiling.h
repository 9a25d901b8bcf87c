// How a product is cut up among blocks and warps, and how a block's operands reach its shared memory.
#pragma once

#include "backend/cuda/kernels/products/packed.h"

namespace tilefuse::cuda {

// What one warp computes, in units of 8 rows and of 16 columns.
template <int kRowUnits, int kColumnUnits>
struct WarpTile {
  static constexpr int kRows = kRowUnits;
  static constexpr int kColumns = kColumnUnits;
  // With few rows the product is bound by memory, so more copies must be in flight.
  static constexpr int kStages = kRowUnits == 1 ? 4 : 3;
};

using FewRows = WarpTile<1, 1>;
using SomeRows = WarpTile<4, 1>;
using ManyRows = WarpTile<8, 2>;

// The most blocks that fit on a multiprocessor with the registers that they need.
constexpr int resident_blocks(Codec codec, int row_units) {
  return row_units == FewRows::kRows ? 4 : row_units == ManyRows::kRows && codec == Codec::kFloat ? 1 : 2;
}

// How a block copies a piece of each of several lines into a stage. 2^shift neighbouring threads share a
// line. With `goes_down` they cover the whole piece, and step from line to line. Otherwise every line has its
// own threads, which step along the piece. Either way a thread's addresses are evenly spaced, and cost almost
// no arithmetic.
struct LineCopy {
  int bytes;  // Of a piece.
  int pitch;  // From one to the next, in the stage.
  int shift;
  bool goes_down;
  int shared_step;
  int64_t global_step;
};

// One thread's part of that, for one stage after another.
class Copier {
 public:
  static constexpr int kWord = sizeof(Words);

  HOST_DEVICE Copier(const LineCopy& copy, int thread, const std::byte* first_line, int64_t line_bytes,
                     int lines)
      : copy_(copy) {
    const int line = thread >> copy.shift;
    offset_ = (thread - (line << copy.shift)) * kWord;
    source_ = first_line + line * line_bytes + offset_;
    target_ = line * copy.pitch + offset_;
    const int turns = copy.goes_down ? (lines - line) * (1 << copy.shift) + kMostThreads - 1
                                     : copy.bytes - offset_ + copy.shared_step - 1;
    count_ = line < lines ? turns >> (copy.goes_down ? 8 : copy.shift + 4) : 0;
  }

  // The last piece may be short. A thread that goes along reads a whole one even so.
  HOST_DEVICE void start_next(std::byte* stage, int bytes_left) {
    const std::byte* from = source_;
    std::byte* to = stage + target_;
    NO_UNROLL for (int left = offset_ < bytes_left ? count_ : 0; left > 0; --left) {
      copy_async(to, from);
      to += copy_.shared_step;
      from += copy_.global_step;
    }
    source_ += copy_.bytes;
  }

 private:
  static_assert(kMostThreads == 1 << 8 && kWord == 1 << 4);

  const LineCopy& copy_;
  const std::byte* source_;
  int offset_;
  int target_;
  int count_;
};

struct Tiling {
  // Blocks go down this many tiles before they move right, so that those in flight share both operands in L2.
  static constexpr int kBand = 16;

  // In tiles.
  struct Position {
    int64_t row;
    int64_t column;
  };

  // The warps along the rows and along the columns, as powers of two. The rest lie along k.
  int row_shift;
  int column_shift;
  int depth_warps;
  int run;  // The records that a warp takes from each stage.
  int stage_records;
  int tile_rows;
  int tile_columns;
  int64_t row_tiles;
  int64_t column_tiles;
  // 2^split_shift neighbouring blocks share a tile, and each takes this many of its records.
  int split_shift;
  int split_records;

  // A stage holds the planes, and then the weights.
  LineCopy a;
  LineCopy b;
  int b_offset;
  int stage_bytes;

  HOST_DEVICE int sum_pitch() const { return tile_columns + 4; }
  HOST_DEVICE Position position(int64_t tile) const {
    if (row_tiles == 1) return {0, tile};
    const int64_t first = tile / (kBand * column_tiles) * kBand;
    const int64_t height = smaller<int64_t>(kBand, row_tiles - first);
    const int64_t within = tile - first * column_tiles;
    return {first + within % height, within / height};
  }
};

}  // namespace tilefuse::cuda
