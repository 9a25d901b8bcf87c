// epilogue(planes · packed weights) on the tensor cores. A block has eight warps, arranged along the rows,
// the columns and k as the problem suits. Both operands stream through a ring of stages in shared memory. The
// sums then meet there, which also lets the epilogue run along whole rows.
#pragma once

#include <type_traits>

#include "backend/cuda/kernels/codecs.h"
#include "backend/cuda/kernels/entry.h"
#include "backend/cuda/kernels/formula.h"

namespace tilefuse::cuda {

// What one warp computes, in units of 8 rows and of 16 columns.
template <int kRowUnits, int kColumnUnits>
struct WarpTile {
  static constexpr int kRows = kRowUnits;
  static constexpr int kColumns = kColumnUnits;
  // With few rows, memory is the limit, and more of it must be under way.
  static constexpr int kStages = kRowUnits == 1 ? 4 : 3;
};

using FewRows = WarpTile<1, 1>;
using SomeRows = WarpTile<4, 1>;
using ManyRows = WarpTile<8, 2>;

// As many as can have the registers that they need.
constexpr int resident_blocks(Codec codec, int row_units) {
  return row_units == FewRows::kRows ? 4 : row_units == ManyRows::kRows && codec == Codec::kFloat ? 1 : 2;
}

// How the 256 threads copy some lines: 2^shift neighbours share each.
struct LineCopy {
  int pitch;  // In shared memory.
  int shift;

  HOST_DEVICE void start(int thread, std::byte* to, const std::byte* from, int64_t line_bytes, int lines,
                         int bytes) const {
    const int first_line = thread >> shift;
    const int line_step = kMostThreads >> shift;
    NO_UNROLL for (int offset = (thread - (first_line << shift)) * 16; offset < bytes;
                   offset += 16 << shift) {
      std::byte* target = to + first_line * pitch + offset;
      const std::byte* source = from + first_line * line_bytes + offset;
      NO_UNROLL for (int line = first_line; line < lines; line += line_step) {
        copy_async(target, source);
        target += line_step * pitch;
        source += line_step * line_bytes;
      }
    }
  }
};

struct Tiling {
  // Blocks go down this many tiles before they move right, so that those in flight share both operands in L2.
  static constexpr int kBand = 16;

  int row_warps;
  int column_warps;
  int depth_warps;
  int run;  // The records that a warp takes from each stage.
  int tile_rows;
  int tile_columns;
  int64_t row_tiles;
  int64_t column_tiles;

  // A stage holds the planes, each of `stage_rows`, and then the weights.
  int stage_rows;
  LineCopy a;
  LineCopy b;
  int b_offset;
  int stage_bytes;

  struct Corner {
    int64_t row;
    int64_t column;
  };

  HOST_DEVICE int stage_records() const { return depth_warps * run; }
  HOST_DEVICE int sum_pitch() const { return tile_columns + 4; }
  HOST_DEVICE Corner corner(int64_t block) const {
    if (row_tiles == 1) return {0, block * tile_columns};
    const int64_t first = block / (kBand * column_tiles) * kBand;
    const int64_t height = smaller<int64_t>(kBand, row_tiles - first);
    const int64_t within = block - first * column_tiles;
    return {(first + within % height) * tile_rows, within / height * tile_columns};
  }
};

struct ProductProblem {
  Planes a;
  Packed b;
  bool b_is_constant;
  int64_t first_row;
  int64_t rows;
  int64_t depth;
  Tiling tiling;
  Formula epilogue;

  // The tensor cores' sum, where it is not finite, may be NaN for the wrong reason: an infinity times a plane
  // that is zero, or the overflow of codes that are not yet scaled. This is the definition.
  HOST_DEVICE_APART float plain_sum(int64_t row, int64_t column) const {
    float sum = 0;
    for (int64_t k = 0; k < depth && sum == sum; ++k) sum += a.value(row, k) * b.value(column, k);
    return sum;
  }
};

template <class A, class Shape>
struct Product : ProductProblem {
  static constexpr bool kAwaitsByItself = true;
  static constexpr int kResidentBlocks = resident_blocks(A::kCodec, Shape::kRows);

  HOST_DEVICE void operator()(const Thread& thread) const { Block(*this, thread).run(); }

 private:
  using Half = typename A::Half;
  using Sum = std::conditional_t<A::kIsExact, uint32_t, float>;
  static constexpr int kUnitLines = is_dense(A::kCodec) ? kRecordColumns : 1;
  static constexpr int kPlaneRecordBytes = kRecordDepth * 2;

  class Block {
   public:
    HOST_DEVICE Block(const Product& problem, const Thread& thread)
        : p_(problem),
          t_(problem.tiling),
          thread_(thread),
          stages_(thread.shared + kTableBytes),
          corner_(t_.corner(thread.block)),
          rows_(static_cast<int>(smaller<int64_t>(t_.tile_rows, p_.rows - corner_.row))),
          columns_(static_cast<int>(smaller<int64_t>(t_.tile_columns, p_.epilogue.columns - corner_.column))),
          own_unit_(thread.warp() % t_.column_warps * Shape::kColumns),
          own_row_(thread.warp() / t_.column_warps % t_.row_warps * Shape::kRows * 8),
          own_part_(thread.warp() / t_.column_warps / t_.row_warps) {
      corner_.row += p_.first_row;
    }

    HOST_DEVICE void run() {
      constexpr int kAhead = Shape::kStages - 1;
      const int step = t_.stage_records();
      // Constant weights need not wait for the kernel that makes the activations.
      if (!p_.b_is_constant) await_earlier_kernels();
      NO_UNROLL for (int stage = 0; stage < kAhead; ++stage) fetch_weights(stage, stage * step);
      if constexpr (A::kCodec == Codec::kTable)
        at<uint16_t>(thread_.shared, thread_.index) = Half::pair(minifloat(p_.b.codes).decode(thread_.index));
      await_earlier_kernels();
      NO_UNROLL for (int stage = 0; stage < kAhead; ++stage) fetch_planes(stage, stage * step);

      const bool has_work = own_row_ < rows_ && own_unit_ * kRecordColumns < columns_;
      int stage = 0;
      NO_UNROLL for (int first = 0; first < p_.b.records; first += step) {
        await_copies<kAhead - 1>();
        sync_block();
        const int free_stage = stage == 0 ? kAhead : stage - 1;
        fetch_weights(free_stage, first + kAhead * step);
        fetch_planes(free_stage, first + kAhead * step);
        const int end = has_work ? smaller((own_part_ + 1) * t_.run, p_.b.records - first) : 0;
        NO_UNROLL for (int record = own_part_ * t_.run; record < end; ++record)
            multiply(stages_ + stage * t_.stage_bytes, record);
        stage = stage == kAhead ? 0 : stage + 1;
      }
      sync_block();
      share_sums();
      sync_block();
      finish();
    }

   private:
    HOST_DEVICE int records_from(int first) const {
      return smaller(t_.stage_records(), p_.b.records - first);
    }

    HOST_DEVICE void fetch_weights(int stage, int first) const {
      const Packed& b = p_.b;
      const int lines = (columns_ + kRecordColumns - 1) / kRecordColumns * kUnitLines;
      t_.b.start(thread_.index, stages_ + stage * t_.stage_bytes + t_.b_offset,
                 b.data + corner_.column / kRecordColumns * kUnitLines * b.line_bytes +
                     int64_t{first} * b.record_bytes,
                 b.line_bytes, lines, records_from(first) * b.record_bytes);
    }

    HOST_DEVICE void fetch_planes(int stage, int first) const {
      const Planes& a = p_.a;
      NO_UNROLL for (int plane = 0; plane < a.count; ++plane) {
        t_.a.start(
            thread_.index, stages_ + stage * t_.stage_bytes + plane * t_.stage_rows * t_.a.pitch,
            a.data + plane * a.plane_bytes + corner_.row * a.row_bytes + int64_t{first} * kPlaneRecordBytes,
            a.row_bytes, rows_, records_from(first) * kPlaneRecordBytes);
      }
      commit_copies();
    }

    HOST_DEVICE void multiply(std::byte* stage, int record) {
      const int lane = thread_.lane();
      Fragment<A> weights[Shape::kColumns];
      UNROLL for (int unit = 0; unit < Shape::kColumns; ++unit) {
        std::byte* line = stage + t_.b_offset + (own_unit_ + unit) * kUnitLines * t_.b.pitch;
        weights[unit].load(p_.b, line + record * p_.b.record_bytes, t_.b.pitch, lane, thread_.shared);
      }
      // Rows beyond the last hold anything, which reaches only sums that are not stored.
      const int row = Shape::kRows == 1 ? smaller(own_row_ + lane % 8, rows_ - 1) : own_row_ + lane % 8;
      const std::byte* planes = stage + row * t_.a.pitch + record * kPlaneRecordBytes + lane / 8 * 16;
      if constexpr (A::kWeightPlanes > 1) {
        multiply_floats(weights, planes);
      } else {
        NO_UNROLL for (int plane = 0; plane < p_.a.count; ++plane)
            multiply_plane(weights, planes + plane * t_.stage_rows * t_.a.pitch);
      }
    }

    HOST_DEVICE void multiply_plane(const Fragment<A> (&weights)[Shape::kColumns], const std::byte* plane) {
      UNROLL for (int row = 0; row < Shape::kRows; ++row) {
        const Words x = load_matrices(plane + row * 8 * t_.a.pitch);
        UNROLL for (int unit = 0; unit < Shape::kColumns; ++unit) {
          const Fragment<A>& w = weights[unit];
          if constexpr (A::kCodec == Codec::kHalf) {
            multiply_step(sums_[row][unit], w.steps[0], x, 0);
            multiply_step(sums_[row][unit], w.steps[0], x, 1);
          } else {
            UNROLL for (int group = 0; group < A::kGroups; ++group) {
              Floats part{};
              UNROLL for (int step = group; step < 2; step += A::kGroups)
                  multiply_step(part, w.steps[0], x, step);
              UNROLL for (int i = 0; i < 4; ++i)
                  add_scaled(sums_[row][unit][i], part[i], w.scales[group][i / 2]);
            }
          }
        }
      }
    }

    // Of the nine products of planes, three are smaller than the rounding of a float32 product. The other six
    // are summed from the smallest up.
    HOST_DEVICE void multiply_floats(const Fragment<A> (&weights)[Shape::kColumns], const std::byte* planes) {
      UNROLL for (int row = 0; row < Shape::kRows; ++row) {
        Words x[kFloatPlanes];
        UNROLL for (int plane = 0; plane < kFloatPlanes; ++plane) x[plane] =
            load_matrices(planes + (plane * t_.stage_rows + row * 8) * t_.a.pitch);
        UNROLL for (int unit = 0; unit < Shape::kColumns; ++unit) {
          Floats part{};
          UNROLL for (int order = kFloatPlanes - 1; order >= 0; --order) {
            UNROLL for (int i = 0; i < 2 * (order + 1); ++i)
                multiply_step(part, weights[unit].steps[i / 2], x[order - i / 2], i % 2);
          }
          UNROLL for (int i = 0; i < 4; ++i) sums_[row][unit][i] += part[i];
        }
      }
    }

    static HOST_DEVICE void multiply_step(Floats& sums, const Words (&weights)[2], const Words& x, int step) {
      multiply_add<Half::kIsBfloat>(sums, weights[step], x[2 * step], x[2 * step + 1]);
    }

    static HOST_DEVICE void add_scaled(Sum& sum, float part, float scale) {
      if constexpr (A::kIsExact) {
        sum += static_cast<Sum>(static_cast<int32_t>(part)) * static_cast<Sum>(static_cast<int32_t>(scale));
      } else {
        sum = std::fma(part, scale, sum);
      }
    }

    HOST_DEVICE Sum* shared_sums(int part, int row, int column) const {
      return &at<Sum>(stages_, (part * t_.tile_rows + row) * t_.sum_pitch() + column);
    }

    HOST_DEVICE void share_sums() const {
      Sum* const first = shared_sums(own_part_, own_row_ + thread_.lane() % 4 * 2,
                                     own_unit_ * kRecordColumns + thread_.lane() / 4);
      UNROLL for (int row = 0; row < Shape::kRows; ++row) {
        UNROLL for (int i = 0; i < 4 * Shape::kColumns; ++i)
            first[(row * 8 + i % 2) * t_.sum_pitch() + i / 2 * 8] = sums_[row][i / 4][i % 4];
      }
    }

    HOST_DEVICE void finish() const {
      const int strips = t_.tile_columns / kLanes;
      NO_UNROLL for (int number = thread_.index; number < rows_ * strips; number += kMostThreads) {
        const int row = number / strips;
        const int column = number % strips * kLanes;
        if (column >= columns_) continue;
        Vector<Sum, kLanes> totals{};
        for (int part = 0; part < t_.depth_warps; ++part) {
          const auto sums = *reinterpret_cast<const Vector<Sum, kLanes>*>(shared_sums(part, row, column));
          UNROLL for (int i = 0; i < kLanes; ++i) totals[i] += sums[i];
        }
        store(totals, Strip::starting(corner_.row + row, corner_.column + column, p_.epilogue.columns));
      }
    }

    HOST_DEVICE void store(const Vector<Sum, kLanes>& totals, const Strip& strip) const {
      const Formula& epilogue = p_.epilogue;
      Lanes<kLanes> values;
      if constexpr (A::kIsExact) {
        const bool is_bare = epilogue.output.format.type == ElementType::kInt32;
        UNROLL for (int i = 0; i < kLanes; ++i) {
          values[i] = static_cast<float>(static_cast<int32_t>(totals[i]));
          if (is_bare && i < strip.count)
            at<Sum>(epilogue.output.data,
                    epilogue.output.offset(epilogue.axes, strip.row, strip.column + i)) = totals[i];
        }
        if (is_bare) return;
      } else {
        const float outer_scale = p_.b.outer_scale ? *p_.b.outer_scale : 1;
        UNROLL for (int i = 0; i < kLanes; ++i) {
          values[i] = totals[i] * outer_scale;
          if (A::kCodec != Codec::kHalf && i < strip.count && !is_finite(values[i]))
            values[i] = p_.plain_sum(strip.row, strip.column + i);
        }
      }
      epilogue.finish(values, strip);
    }

    const Product& p_;
    const Tiling& t_;
    Thread thread_;
    std::byte* stages_;
    Tiling::Corner corner_;
    int rows_;
    int columns_;
    int own_unit_;
    int own_row_;
    int own_part_;
    Vector<Sum, 4> sums_[Shape::kRows][Shape::kColumns] = {};
  };
};

// The kernel whose warps have this many units of rows, for weights that are decoded to this type.
template <class Half>
Entry product_entry(const Packed& b, bool is_exact, int row_units);

}  // namespace tilefuse::cuda
