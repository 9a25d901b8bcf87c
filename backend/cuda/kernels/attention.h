// Attention in float32 with an online softmax, over dense keys or a paged cache. A group is the query rows
// that share keys: one matrix of the batch or, with a cache, all the tokens and query heads of one KV head.
#pragma once

#include "backend/cuda/kernels/formula.h"
#include "backend/cuda/kernels/pages.h"

namespace tilefuse::cuda {

// Where no score is finite yet, weights are measured against 0, which keeps them 0 and not NaN.
HOST_DEVICE float weight_of(float score, float largest) {
  return std::exp(score - (largest == -kInfinity ? 0 : largest));
}

struct AttentionProblem {
  static constexpr int kChunk = 64;  // Of keys.
  static constexpr int kDepthSlice = 128;
  // A split's result for a row: its largest score, its sum of weights, and its weighted values.
  static constexpr int kPartialHeader = 2;

  Formula scores;  // Its rows are those of all the groups, and its output is the op's.
  Access queries;
  RowAxes groups;
  Sequence keys;
  Sequence values;
  float query_scale;
  float key_scale;
  bool nan_is_zero;
  Access sinks;  // On the scores' axes, as the biases are. Each has no data if it is missing.
  bool is_paged;
  Pages pages;
  Access biases;  // A table for each row, which is the second input of the scores.
  int64_t bias_count;
  bool is_bias_by_distance;

  int64_t group_rows;
  int tile_rows;
  // With few rows, the chunks are dealt out to this many blocks, whose results a second kernel merges.
  int splits;
  float* partials;

  HOST_DEVICE float* partial(int64_t row, int split) const {
    return partials + (row * splits + split) * (kPartialHeader + values.width);
  }

  // Of the query at the position `query`.
  HOST_DEVICE_APART Floats scored(Floats products, Strip keys, int64_t query) const {
    return scores.evaluate_with(products, [&](int input) {
      if (!biases.data) return scores.load<4>(input, keys);
      const int64_t table = biases.offset(scores.axes, keys.row);
      Floats lanes;
      UNROLL for (int i = 0; i < 4; ++i) {
        const int64_t entry = is_bias_by_distance ? query - keys.column - i : keys.column + i;
        lanes[i] =
            at<float>(biases.data, table + smaller(larger<int64_t>(entry, 0), bias_count - 1) * biases.step);
      }
      return lanes;
    });
  }

  // The weights are measured against `largest`. Their sum is positive, unless the row has no key or its
  // softmax is NaN.
  HOST_DEVICE float normalized(int64_t row, float value, float largest, float total) const {
    if (sinks.data) {
      const float sink = sinks.get(sinks.offset(scores.axes, row));
      const float shrink = weight_of(largest, larger(largest, sink));
      value *= shrink;
      total = total * shrink + weight_of(sink, larger(largest, sink));
    }
    if (total > 0) return value / total;
    const bool has_no_keys =
        is_paged ? pages.length(row % group_rows / pages.members) <= 0 : scores.columns == 0;
    return nan_is_zero || has_no_keys ? 0 : kNan;
  }
};

// A block is 16 by 16 threads, each with kRows rows of 4 keys, and then of 4 columns in each of kBands bands.
template <int kRows, int kBands>
struct Attend : AttentionProblem {
  static constexpr int kSide = 16;
  static constexpr int kTileRows = kSide * kRows;
  static constexpr int kTileWidth = kChunk * kBands;
  static constexpr int kChunkPitch = kChunk + 4;

  // What a row sees.
  struct View {
    int64_t sequence;
    int64_t begin;
    int64_t end;
  };

  // In shared memory, where the queries follow it, and then the keys or the values.
  struct Tile {
    float weights[kTileRows * kChunkPitch];
    int64_t key_offsets[kChunk];
    int64_t value_offsets[kChunk];
    int64_t query_offsets[kTileRows];
    View views[kTileRows];
  };

  HOST_DEVICE int slice_depth() const { return (smaller(keys.width, +kDepthSlice) + 3) / 4 * 4; }
  HOST_DEVICE int query_pitch() const { return slice_depth() + 4; }
  HOST_DEVICE int64_t row_tiles() const { return (group_rows + tile_rows - 1) / tile_rows; }
  HOST_DEVICE int width_tiles() const { return (values.width + kTileWidth - 1) / kTileWidth; }
  int shared_bytes() const {
    return sizeof(Tile) +
           4 * (kTileRows * query_pitch() + larger(slice_depth() * kChunkPitch, kChunk * kTileWidth));
  }

  HOST_DEVICE void operator()(const Thread& thread) const { Block(*this, thread).run(); }

 private:
  class Block {
   public:
    HOST_DEVICE Block(const Attend& problem, const Thread& thread)
        : p_(problem),
          thread_(thread.index),
          own_row_(thread.index / kSide * kRows),
          own_column_(thread.index % kSide * 4),
          tile_(at<Tile>(thread.shared)),
          queries_(&at<float>(thread.shared + sizeof(Tile))),
          operand_(queries_ + kTileRows * p_.query_pitch()) {
      int64_t rest = thread.block;
      split_ = static_cast<int>(rest % p_.splits);
      rest /= p_.splits;
      first_column_ = static_cast<int>(rest % p_.width_tiles()) * kTileWidth;
      rest /= p_.width_tiles();
      group_ = rest / p_.row_tiles();
      const int64_t within = rest % p_.row_tiles() * p_.tile_rows;
      first_row_ = group_ * p_.group_rows + within;
      rows_ = static_cast<int>(smaller<int64_t>(p_.tile_rows, p_.group_rows - within));
    }

    HOST_DEVICE void run() {
      UNROLL for (float& largest : largest_) largest = -kInfinity;
      if (thread_ < rows_) {
        tile_.views[thread_] = view_of(first_row_ + thread_);
        tile_.query_offsets[thread_] = p_.queries.offset(p_.scores.axes, first_row_ + thread_);
      }
      sync_block();
      if (p_.keys.width <= kDepthSlice) load_queries(0);
      // Neighbouring rows of one sequence share a pass over its keys.
      for (int first = 0, end = 0; first < rows_; first = end) {
        View all = tile_.views[first];
        for (end = first + 1; end < rows_ && tile_.views[end].sequence == all.sequence; ++end)
          all = {all.sequence, smaller(all.begin, tile_.views[end].begin),
                 larger(all.end, tile_.views[end].end)};
        for (int64_t key = all.begin + int64_t{kChunk} * split_; key < all.end;
             key += int64_t{kChunk} * p_.splits)
          attend_to_chunk(all.sequence, key, static_cast<int>(smaller<int64_t>(kChunk, all.end - key)), first,
                          end);
      }
      store();
    }

   private:
    HOST_DEVICE View view_of(int64_t row) const {
      if (!p_.is_paged) return {0, 0, p_.scores.columns};
      const Pages& pages = p_.pages;
      const int64_t token = row % p_.group_rows / pages.members;
      const int64_t length = pages.length(token);
      const int64_t sequence = length > 0 ? pages.sequence(token) : -1;
      if (sequence < 0 || pages.blocks == 0) return {-1, 0, 0};
      return {sequence, pages.window > 0 ? larger<int64_t>(length - pages.window, 0) : 0, length};
    }

    HOST_DEVICE void attend_to_chunk(int64_t sequence, int64_t first_key, int count, int first, int end) {
      if (thread_ < count) {
        const int64_t position = first_key + thread_;
        const int64_t block = p_.is_paged ? larger<int64_t>(p_.pages.block(sequence, position), 0) : 0;
        const int64_t within = p_.is_paged ? position % p_.pages.block_size : position;
        const auto offset_in = [&](const Sequence& all) {
          return all.offset(p_.groups, group_) + block * all.block_stride + within * all.position_stride;
        };
        tile_.key_offsets[thread_] = offset_in(p_.keys);
        tile_.value_offsets[thread_] = offset_in(p_.values);
      }
      const bool has_rows = own_row_ < end && own_row_ + kRows > first;
      Floats scores[kRows] = {};
      for (int depth = 0; depth < p_.keys.width; depth += kDepthSlice) {
        sync_block();
        if (p_.keys.width > kDepthSlice) load_queries(depth);
        load(p_.keys, {tile_.key_offsets, count, kChunk, depth, p_.keys.width, p_.slice_depth()},
             {operand_, 1, kChunkPitch}, p_.key_scale, p_.keys.position_stride == 1);
        sync_block();
        if (has_rows) multiply(queries_, p_.query_pitch(), operand_, kChunkPitch, p_.slice_depth(), scores);
      }
      float shrink[kRows];
      UNROLL for (int r = 0; r < kRows; ++r) {
        const int row = own_row_ + r;
        shrink[r] = weigh(r, scores[r], first_key + own_column_, row >= first && row < end);
      }
      sync_block();
      load(p_.values, {tile_.value_offsets, count, kChunk, first_column_, p_.values.width, kTileWidth},
           {operand_, kTileWidth, 1}, 1, false);
      sync_block();
      UNROLL for (int band = 0; band < kBands; ++band) {
        Floats added[kRows] = {};
        if (has_rows)
          multiply(tile_.weights, kChunkPitch, operand_ + band * kChunk, kTileWidth, count, added);
        UNROLL for (int r = 0; r < kRows; ++r) {
          if (own_row_ + r < first || own_row_ + r >= end) continue;  // Another sequence's values may be NaN.
          UNROLL for (int i = 0; i < 4; ++i) sums_[band][r][i] = sums_[band][r][i] * shrink[r] + added[r][i];
        }
      }
    }

    // Turns four products into weights, and gives the factor by which the row's earlier ones shrink.
    HOST_DEVICE float weigh(int r, Floats scores, int64_t key, bool is_active) {
      const View view = is_active ? tile_.views[own_row_ + r] : View{};
      if (key < view.end && p_.scores.code.length > 0)
        scores = p_.scored(
            scores, {first_row_ + own_row_ + r, key, static_cast<int>(smaller<int64_t>(4, view.end - key))},
            view.end - 1);
      float largest = largest_[r];
      UNROLL for (int i = 0; i < 4; ++i) {
        if (key + i < view.begin || key + i >= view.end) scores[i] = -kInfinity;
        largest = larger(largest, scores[i]);
      }
      largest = reduce_lanes(largest, kSide, [](float a, float b) { return larger(a, b); });
      const float shrink = weight_of(largest_[r], largest);
      largest_[r] = largest;
      totals_[r] *= shrink;
      UNROLL for (float& score : scores.values) totals_[r] += score = weight_of(score, largest);
      *reinterpret_cast<Floats*>(tile_.weights + (own_row_ + r) * kChunkPitch + own_column_) = scores;
      return shrink;
    }

    // Adds the thread's rows of a, times its four columns of b. Both are padded to a multiple of 4 in depth.
    HOST_DEVICE void multiply(const float* a, int a_pitch, const float* b, int b_pitch, int depth,
                              Floats (&sums)[kRows]) const {
      for (int k = 0; k < depth; k += 4) {
        Floats left[kRows];
        UNROLL for (int r = 0; r < kRows; ++r) left[r] =
            *reinterpret_cast<const Floats*>(a + (own_row_ + r) * a_pitch + k);
        UNROLL for (int step = 0; step < 4; ++step) {
          const Floats right = *reinterpret_cast<const Floats*>(b + (k + step) * b_pitch + own_column_);
          UNROLL for (int i = 0; i < 4 * kRows; ++i) sums[i / 4][i % 4] =
              std::fma(left[i / 4][step], right[i % 4], sums[i / 4][i % 4]);
        }
      }
    }

    // Parts of some vectors of a tensor. What lies beyond `count` or `width` reads as zero.
    struct Source {
      const int64_t* offsets;
      int count;
      int padded_count;
      int first_column;
      int width;
      int padded_columns;
    };
    struct Target {
      float* values;
      int vector_pitch;
      int column_pitch;
    };

    HOST_DEVICE void load_queries(int depth) {
      load(p_.queries, {tile_.query_offsets, rows_, rows_, depth, p_.keys.width, p_.slice_depth()},
           {queries_, p_.query_pitch(), 1}, p_.query_scale, false);
    }

    HOST_DEVICE void load(const Access& from, const Source& source, const Target& target, float scale,
                          bool runs_across) const {
      std::byte* const data = from.data;
      const auto load_as = [&](const auto& read) {
        load_with(read, from.step, source, target, scale, runs_across);
      };
      if (from.format.bits == 32) return load_as([=](int64_t offset) { return at<float>(data, offset); });
      const bool is_bfloat = from.format.type == ElementType::kBfloat16;
      load_as([=](int64_t offset) {
        const uint16_t half = at<uint16_t>(data, offset);
        return is_bfloat ? Bfloat16::low(half) : Float16::low(half);
      });
    }

    // Neighbouring threads read neighbouring addresses, and each has a batch of reads under way at once.
    template <class Read>
    HOST_DEVICE void load_with(const Read& read, int64_t step, const Source& source, const Target& target,
                               float scale, bool runs_across) const {
      constexpr int kWarps = kMostThreads / kWarp;
      constexpr int kBatch = 8;
      const int fast_count = runs_across ? source.padded_count : source.padded_columns;
      const int slow_count = runs_across ? source.padded_columns : source.padded_count;
      NO_UNROLL for (int fast = thread_ % kWarp; fast < fast_count; fast += kWarp) {
        NO_UNROLL for (int first = thread_ / kWarp; first < slow_count; first += kWarps * kBatch) {
          float batch[kBatch];
          UNROLL for (int i = 0; i < kBatch; ++i) {
            const int vector = runs_across ? fast : first + i * kWarps;
            const int column = source.first_column + (runs_across ? first + i * kWarps : fast);
            batch[i] = vector < source.count && column < source.width
                           ? read(source.offsets[vector] + column * step) * scale
                           : 0;
          }
          const int fast_pitch = runs_across ? target.vector_pitch : target.column_pitch;
          const int slow_pitch = runs_across ? target.column_pitch : target.vector_pitch;
          UNROLL for (int i = 0; i < kBatch; ++i) {
            if (const int slow = first + i * kWarps; slow < slow_count)
              target.values[fast * fast_pitch + slow * slow_pitch] = batch[i];
          }
        }
      }
    }

    HOST_DEVICE void store() const {
      const Access& output = p_.scores.output;
      UNROLL for (int r = 0; r < kRows; ++r) {
        const float total = reduce_lanes(totals_[r], kSide, [](float a, float b) { return a + b; });
        const int64_t row = first_row_ + own_row_ + r;
        if (own_row_ + r >= rows_) continue;
        float* const partial = p_.splits > 1 ? p_.partial(row, split_) : nullptr;
        if (partial && first_column_ + own_column_ == 0) {
          partial[0] = largest_[r];
          partial[1] = total;
        }
        UNROLL for (int band = 0; band < kBands; ++band) {
          const int column = first_column_ + band * kChunk + own_column_;
          const int count = smaller(4, p_.values.width - column);
          Floats values = sums_[band][r];
          UNROLL for (int i = 0; i < 4; ++i) {
            if (i >= count) continue;
            if (partial) partial[kPartialHeader + column + i] = values[i];
            if (!partial) values[i] = p_.normalized(row, values[i], largest_[r], total);
          }
          if (!partial && count > 0) output.store(output.offset(p_.scores.axes, row, column), count, values);
        }
      }
    }

    const Attend& p_;
    int thread_;
    int own_row_;
    int own_column_;
    Tile& tile_;
    float* queries_;
    float* operand_;

    int split_;
    int first_column_;
    int64_t group_;
    int64_t first_row_;
    int rows_;

    float largest_[kRows];
    float totals_[kRows] = {};  // Of this thread's keys alone.
    Floats sums_[kBands][kRows] = {};
  };
};

struct MergeSplits : AttentionProblem {
  int64_t count;

  HOST_DEVICE void operator()(int64_t item) const {
    const int64_t row = item / values.width;
    const int64_t column = item % values.width;
    float largest = -kInfinity;
    for (int split = 0; split < splits; ++split) largest = larger(largest, partial(row, split)[0]);
    float total = 0;
    float value = 0;
    for (int split = 0; split < splits; ++split) {
      const float* part = partial(row, split);
      const float weight = weight_of(part[0], largest);
      total += weight * part[1];
      value += weight * part[kPartialHeader + column];
    }
    scores.output.set(scores.output.offset(scores.axes, row, column), normalized(row, value, largest, total));
  }
};

}  // namespace tilefuse::cuda
