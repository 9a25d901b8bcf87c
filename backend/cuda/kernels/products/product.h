// epilogue(planes · packed weights) on the tensor cores. A block has eight warps, arranged along the rows,
// the columns and k as the problem suits. Both operands stream through a ring of stages in shared memory. The
// warps' partial sums are then added there, which also lets the epilogue run along whole rows.
#pragma once

#include <bit>
#include <type_traits>

#include "backend/cuda/kernels/entry.h"
#include "backend/cuda/kernels/formula.h"
#include "backend/cuda/kernels/products/codecs.h"
#include "backend/cuda/kernels/products/groups.h"
#include "backend/cuda/kernels/products/tiling.h"

namespace tilefuse::cuda {

// What one block computes.
struct ProductTask {
  int64_t row;  // The first, as the columns are.
  int64_t column;
  int64_t weight_column;  // In a stack, it counts the matrices before its own.
  int rows;
  int columns;
  int split;
  int first_record;
  int records;
};

struct ProductProblem {
  Planes a;
  Packed b;
  bool b_is_constant;
  int64_t first_row;
  int64_t rows;
  int64_t depth;
  RowGroups groups;
  Tiling tiling;
  Formula epilogue;  // If k is split, it only stores the sums, and each split has `rows` rows of its own.

  HOST_DEVICE ProductTask task_of(int64_t block) const {
    const Tiling& t = tiling;
    const Tiling::Position tile = t.position(block >> t.split_shift);
    ProductTask task;
    task.row = first_row + tile.row * t.tile_rows;
    task.rows = static_cast<int>(smaller<int64_t>(t.tile_rows, first_row + rows - task.row));
    task.weight_column = task.column = tile.column * t.tile_columns;
    task.columns = static_cast<int>(smaller<int64_t>(t.tile_columns, epilogue.columns - task.column));
    task.split = static_cast<int>(block) & ((1 << t.split_shift) - 1);
    task.first_record = task.split * t.split_records;
    task.records = smaller(t.split_records, b.records - task.first_record);
    if (groups.matrices == 0) return task;

    await_earlier_kernels();
    const RowGroups::Tile group = groups.tiles[tile.row];
    task.row = group.first_row;
    task.rows = group.rows;
    task.weight_column += group.matrix * padded_columns(epilogue.columns);
    return task;
  }

  // The row of the epilogue for one of a task's.
  HOST_DEVICE int64_t place_of(const ProductTask& task, int row) const {
    return (groups.matrices == 0 ? task.row + row : groups.places[task.row + row]) + task.split * rows;
  }

  // Recomputes a sum that is not finite, term by term. The tensor cores may give NaN for the wrong reason: an
  // infinity times a plane that is zero, or the overflow of codes that are not yet scaled.
  HOST_DEVICE_APART float plain_sum(int64_t row, int64_t weight_column, int first_record) const {
    const int64_t first = int64_t{first_record} * kRecordDepth;
    const int64_t end = smaller(first + int64_t{tiling.split_records} * kRecordDepth, depth);
    float sum = 0;
    for (int64_t k = first; k < end && !std::isnan(sum); ++k)
      sum += a.value(row, k) * b.value(weight_column, k);
    return sum;
  }
};

// Adds up the sums of a product whose k was split among blocks, in order, and applies its epilogue.
struct AddSplits {
  int64_t count;  // Of strips.
  int64_t first_row;
  int splits;
  int64_t split_step;
  Access sums;  // [splits, rows, columns]
  Formula epilogue;

  HOST_DEVICE void operator()(int64_t item) const {
    const Strip strip = Strip::numbered(item, epilogue.columns);
    Lanes<kLanes> totals{};
    for (int split = 0; split < splits; ++split) {
      const int64_t first = split * split_step + strip.row * epilogue.columns + strip.column;
      const Lanes<kLanes> part = sums.load<kLanes>(first, strip.count);
      UNROLL for (int i = 0; i < kLanes; ++i) totals[i] += part[i];
    }
    epilogue.finish(totals, {first_row + strip.row, strip.column, strip.count});
  }
};

template <class A, class Shape>
struct Product : ProductProblem {
  static constexpr bool kAwaitsByItself = true;
  static constexpr int kResidentBlocks = resident_blocks(A::kCodec, Shape::kRows);

  HOST_DEVICE void operator()(const Thread& thread) const { Block(*this, thread).run(); }

 private:
  using Half = A::Half;
  template <auto kValue>
  using Constant = std::integral_constant<decltype(kValue), kValue>;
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
          own_unit_((thread.warp() & ((1 << t_.column_shift) - 1)) * Shape::kColumns),
          own_row_((thread.warp() >> t_.column_shift & ((1 << t_.row_shift) - 1)) * Shape::kRows * 8),
          own_part_(thread.warp() >> (t_.column_shift + t_.row_shift)) {}

    HOST_DEVICE void run() {
      const ProductTask task = p_.task_of(thread_.block);
      if (task.rows == 0) return;
      Fragment<A>::fill_table(p_.b, thread_);
      stream_operands(task);
      sync_block();
      share_sums();
      sync_block();
      finish(p_.task_of(thread_.block));  // Again, so that it takes no registers meanwhile.
    }

   private:
    HOST_DEVICE void stream_operands(const ProductTask& task) {
      constexpr int kAhead = Shape::kStages - 1;
      const Planes& a = p_.a;
      const Packed& b = p_.b;
      Copier planes(t_.a, thread_.index, a.line(task.row, 0) + task.first_record * kPlaneRecordBytes,
                    a.line_bytes, task.rows * a.count);
      Copier weights(t_.b, thread_.index,
                     b.data + task.weight_column / kRecordColumns * kUnitLines * b.line_bytes +
                         task.first_record * b.record_bytes,
                     b.line_bytes, (task.columns + kRecordColumns - 1) / kRecordColumns * kUnitLines);
      const auto fetch_weights = [&](int stage, int records_left) {
        weights.start_next(stages_ + stage * t_.stage_bytes + t_.b_offset, records_left * b.record_bytes);
      };
      const auto fetch_planes = [&](int stage, int records_left) {
        planes.start_next(stages_ + stage * t_.stage_bytes, records_left * kPlaneRecordBytes);
        commit_copies();
      };

      // Constant weights need not wait for the kernel that makes the activations.
      if (!p_.b_is_constant) await_earlier_kernels();
      NO_UNROLL for (int stage = 0; stage < kAhead; ++stage)
          fetch_weights(stage, task.records - stage * t_.stage_records);
      await_earlier_kernels();
      NO_UNROLL for (int stage = 0; stage < kAhead; ++stage)
          fetch_planes(stage, task.records - stage * t_.stage_records);

      // Rows beyond the last hold anything, which reaches only sums that are not stored.
      const int lane = thread_.lane();
      const int row = Shape::kRows == 1 ? smaller(own_row_ + lane % 8, task.rows - 1) : own_row_ + lane % 8;
      const int first = own_part_ * t_.run;
      const int own_planes = row * a.count * t_.a.pitch + lane / 8 * 16 + first * kPlaneRecordBytes;
      const int own_weights = t_.b_offset + own_unit_ * kUnitLines * t_.b.pitch + first * b.record_bytes;
      const int most = own_row_ < task.rows && own_unit_ * kRecordColumns < task.columns ? t_.run : 0;
      with_formats([&](auto plane_count, auto scale_type) {
        NO_UNROLL for (int left = task.records, stage = 0, free = kAhead; left > 0;
                       left -= t_.stage_records) {
          await_copies<kAhead - 1>();
          sync_block();
          fetch_weights(free, left - kAhead * t_.stage_records);
          fetch_planes(free, left - kAhead * t_.stage_records);
          std::byte* const base = stages_ + stage * t_.stage_bytes;
          multiply<plane_count.value, scale_type.value>(base + own_planes, base + own_weights,
                                                        smaller(most, left - first));
          free = stage;
          stage = stage == kAhead ? 0 : stage + 1;
        }
      });
    }

    // Calls `body` with the plane count and the scale type as constants, so its loop does not branch on them.
    template <class Body>
    HOST_DEVICE void with_formats(const Body& body) const {
      using enum ElementType;
      const auto with_planes = [&](auto planes) {
        if constexpr (!is_dense(A::kCodec) && !A::kIsExact) {
          if (p_.b.scales.type == kBfloat16) return body(planes, Constant<kBfloat16>());
          if (p_.b.scales.type == kFloat16) return body(planes, Constant<kFloat16>());
        }
        body(planes, Constant<kFloat32>());
      };
      if constexpr (A::kCodec != Codec::kFloat) {
        if (!Half::kIsBfloat || A::kCodec == Codec::kHalf || p_.a.count == 1)
          return with_planes(Constant<1>());
      }
      if constexpr (Half::kIsBfloat && A::kCodec != Codec::kHalf) with_planes(Constant<kFloatPlanes>());
    }

    template <int kPlanes, ElementType kScales>
    HOST_DEVICE void multiply(const std::byte* planes, std::byte* weights, int records) {
      const auto multiply_next = [&] {
        multiply_record<kPlanes, kScales>(planes, weights);
        planes += kPlaneRecordBytes;
        weights += p_.b.record_bytes;
      };
      // Unrolled by two, since with few rows one record is a single chain of dependent instructions.
      if constexpr (Shape::kRows == 1) {
        NO_UNROLL for (; records >= 2; records -= 2) {
          multiply_next();
          multiply_next();
        }
      }
      NO_UNROLL for (; records > 0; --records) multiply_next();
    }

    template <int kPlanes, ElementType kScales>
    HOST_DEVICE void multiply_record(const std::byte* planes, std::byte* record) {
      Fragment<A> weights[Shape::kColumns];
      UNROLL for (int unit = 0; unit < Shape::kColumns; ++unit) weights[unit].template load<kScales>(
          p_.b, record + unit * kUnitLines * t_.b.pitch, t_.b.pitch, thread_.lane(), thread_.shared);
      UNROLL for (int row = 0; row < Shape::kRows; ++row) {
        Words x[kPlanes];
        UNROLL for (int plane = 0; plane < kPlanes; ++plane) x[plane] =
            load_matrices(planes + (row * 8 * kPlanes + plane) * t_.a.pitch);
        UNROLL for (int unit = 0; unit < Shape::kColumns; ++unit)
            accumulate(sums_[row][unit], weights[unit], x);
      }
    }

    // The planes' products are summed from the smallest up. Where both operands have three, the three
    // smallest of the nine are left out: they are below the rounding of a float32 product.
    template <int kPlanes>
    static HOST_DEVICE void accumulate(Vector<Sum, 4>& sums, const Fragment<A>& weights,
                                       const Words (&x)[kPlanes]) {
      if constexpr (A::kCodec == Codec::kHalf) {
        UNROLL for (int step = 0; step < 2; ++step) multiply_step(sums, weights.steps[0], x[0], step);
      } else {
        UNROLL for (int group = 0; group < A::kGroups; ++group) {
          Floats part{};
          UNROLL for (int order = kPlanes - 1; order >= 0; --order) {
            UNROLL for (int plane = 0; plane < A::kWeightPlanes; ++plane) {
              UNROLL for (int step = group; step < 2; step += A::kGroups) {
                if (plane <= order) multiply_step(part, weights.steps[plane], x[order - plane], step);
              }
            }
          }
          UNROLL for (int i = 0; i < 4; ++i) add_scaled(sums[i], part[i], weights.scales[group][i / 2]);
        }
      }
    }

    static HOST_DEVICE void multiply_step(Floats& sums, const Words (&weights)[2], const Words& x, int step) {
      multiply_add<Half::kIsBfloat>(sums, weights[step], x[2 * step], x[2 * step + 1]);
    }

    static HOST_DEVICE void add_scaled(Sum& sum, float part, float scale) {
      if constexpr (A::kIsExact) {
        sum += static_cast<Sum>(static_cast<int32_t>(part)) * static_cast<Sum>(static_cast<int32_t>(scale));
      } else if constexpr (is_dense(A::kCodec)) {
        sum += part;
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

    HOST_DEVICE void finish(const ProductTask& task) const {
      const int strips = t_.tile_columns / kLanes;
      constexpr int kWarpShift = std::countr_zero<unsigned>(Shape::kColumns * kRecordColumns / kLanes);
      const int shift = t_.column_shift + kWarpShift;
      NO_UNROLL for (int number = thread_.index; number < task.rows * strips; number += kMostThreads) {
        const int row = number >> shift;
        const int column = (number & (strips - 1)) * kLanes;
        if (column >= task.columns) continue;
        Vector<Sum, kLanes> totals{};
        for (int part = 0; part < t_.depth_warps; ++part) {
          const auto sums = *reinterpret_cast<const Vector<Sum, kLanes>*>(shared_sums(part, row, column));
          UNROLL for (int i = 0; i < kLanes; ++i) totals[i] += sums[i];
        }
        store(totals, task, row, column);
      }
    }

    HOST_DEVICE void store(const Vector<Sum, kLanes>& totals, const ProductTask& task, int row,
                           int column) const {
      const Formula& epilogue = p_.epilogue;
      const Strip strip = Strip::starting(p_.place_of(task, row), task.column + column, epilogue.columns);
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
        const float outer_scale = (p_.b.outer_scale ? *p_.b.outer_scale : 1) * Fragment<A>::kShortfall;
        UNROLL for (int i = 0; i < kLanes; ++i) {
          values[i] = totals[i] * outer_scale;
          if (A::kCodec != Codec::kHalf && i < strip.count && !is_finite(values[i]))
            values[i] = p_.plain_sum(task.row + row, task.weight_column + column + i, task.first_record);
        }
      }
      epilogue.finish(values, strip);
    }

    const Product& p_;
    const Tiling& t_;
    Thread thread_;
    std::byte* stages_;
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
