// A tile is a few tokens' queries for one head. They meet the keys in chunks at fixed positions. Each chunk
// gives a softmax of its own, and these are merged in order. So a token's bits depend neither on its
// neighbours nor on the blocks, and where tiles are few, the chunks can be shared out between threads.
#include <fmt/format.h>

#include <cmath>
#include <limits>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/rotary.h"
#include "backend/cpu/kernels/sinks.h"
#include "backend/cpu/paged/cache_pool.h"
#include "backend/cpu/tiling.h"
#include "backend/cpu/vector_program.h"

namespace tilefuse::cpu {
namespace {

using enum ir::PagedAttention::Input;
using Positions = ir::PageTable::Positions;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int64_t kKeyChunk = CachedChunk::kPositions;
// An odd number of cache lines, so that the rows do not compete for one set.
constexpr int64_t kScoreStride = kKeyChunk + kPanel;
// So many rows of scores stay in L1.
constexpr int64_t kMostQueries = 24;

// For each query, a softmax over some of the keys: the weighted sum of the values, the largest score, and the
// sum of the weights, which are relative to that score.
struct Partials {
  float* data;
  int64_t width;  // Padded.

  int64_t stride() const { return width + kPanel; }
  Partials from(int64_t query) const { return {sums(query), width}; }
  float* sums(int64_t query) const { return data + query * stride(); }
  float& largest(int64_t query) const { return sums(query)[width]; }
  float& total(int64_t query) const { return sums(query)[width + 1]; }
};

// Neighbouring tokens of one sequence, and one head.
struct Run {
  Range tokens;
  int64_t head;
  int64_t sequence;
  Positions seen;  // By any of them.

  Range chunks() const {
    const int64_t first = seen.begin / kKeyChunk;
    return {first, ceil_div(seen.end, kKeyChunk) - first};
  }
};

class PagedAttentionKernel final : public TiledKernel {
 public:
  PagedAttentionKernel(const KernelContext& context, const ir::PagedAttention& op)
      : TiledKernel(context),
        op_(op),
        scores_(op.scores, context.simd),
        add_(context.simd.find_loop(ir::Function::kAdd, ElementType::kFloat32)),
        multiply_(context.simd.find_loop(ir::Function::kMul, ElementType::kFloat32)),
        keys_(context.simd, /*holds_keys=*/true),
        values_(context.simd, /*holds_keys=*/false) {}

  void run(const Tile& tile) const override {
    const ir::PageTable table(op_, inputs_);
    if (tile.phase == kStore) return store(table, tile);
    if (tile.phase == kAttend)
      return for_each_run(table, tile.index / parts_, [&](const Run& run) { attend(table, run, tile); });
    const Range cells = merged_[tile.index];
    for (int64_t cell = cells.begin; cell < cells.begin + cells.size; ++cell) {
      for_each_run(table, cell, [&](const Run& run) {
        conclude(run, tile.scratch, [&](int64_t chunk) { return shared_partials(run, chunk, tile); });
      });
    }
  }

  std::string describe_tile() const override {
    return fmt::format("{} queries x {} keys{}", groups_.piece * members_, kKeyChunk,
                       parts_ > 1 ? fmt::format(", keys in {}", parts_) : "");
  }

 private:
  enum Phase : size_t { kStore, kAttend, kMerge };

  Work divide(const ir::Evaluation& tensors) override {
    inputs_ = tensors.inputs;
    output_ = tensors.output();
    const int64_t tokens = output_.shape[0];
    heads_ = output_.shape[1];
    members_ = output_.shape[2];
    width_ = output_.shape[3];
    depth_ = inputs_[kQueries].shape[3];
    keys_.bind(inputs_[kKeyPool], depth_);
    values_.bind(inputs_[kValuePool], width_);
    most_chunks_ = ceil_div(ir::PageTable(op_, inputs_).longest(), kKeyChunk);

    // Only a run can tell where each sequence's tokens are, but while decoding all have as many.
    const int64_t each = ceil_div(tokens, std::max<int64_t>(inputs_[kTables].shape[0], 1));
    groups_ = {tokens, std::clamp<int64_t>(kMostQueries / members_, 1, each)};
    const int64_t cells = groups_.count() * heads_;
    const int64_t wanted = threads() == 1 ? 1 : 4 * threads();
    parts_ = cells >= wanted || most_chunks_ < 2
                 ? 1
                 : std::min(round_up(ceil_div(wanted, cells), threads()), most_chunks_);
    const int64_t queries = groups_.piece * members_;
    constexpr int64_t kMergesPerTile = 512;
    // The tokens of a panel share cache lines. Those of different sequences do not, and go with their cells.
    stored_ = {inputs_[kSlots].shape[0], std::min(each, kPanel)};
    merged_ = Partition::even(parts_ > 1 ? cells : 0, kMergesPerTile / (queries * most_chunks_ + 1));

    const int64_t stride = partials_at(nullptr).stride();
    const int64_t widest = padded(std::max(depth_, width_));
    ScratchLayout scratch;
    scratch.take(std::max({scores_.scratch_floats(), 2 * widest, kKeyChunk}));
    row_offset_ = scratch.take(widest);
    queries_offset_ = scratch.take(queries * padded(depth_));
    scores_offset_ = scratch.take(queries * kScoreStride);
    biases_offset_ = scratch.take(op_.has_biases ? queries * kScoreStride : 0);
    chunk_offset_ = scratch.take(std::max(keys_.scratch_floats(), values_.scratch_floats()));
    partials_offset_ = scratch.take(queries * stride);
    merged_offset_ = scratch.take(queries * stride);
    return {{heads_ * stored_.count(), cells * parts_, merged_.count()},
            scratch.size(),
            parts_ > 1 ? heads_ * most_chunks_ * tokens * members_ * stride : 0};
  }

  Partials partials_at(float* memory) const { return {memory, padded(width_)}; }

  Partials shared_partials(const Run& run, int64_t chunk, const Tile& tile) const {
    return partials_at(tile.workspace)
        .from(((run.head * most_chunks_ + chunk) * groups_.extent + run.tokens.begin) * members_);
  }

  // Rows of one token's queries or keys.
  void turn(int64_t token, float* rows, int64_t count, float* scratch) const {
    if (!op_.has_rotary) return;
    const int64_t angles = inputs_.back().shape[1];
    const auto angles_at = [&](size_t input, float* copy) {
      const Matrix stored = matrix_at(inputs_[input], ir::Extents()).at(token, 0);
      if (stored.has_float_rows()) return stored.floats();
      simd().load(stored, 1, angles, copy, 0);
      return copy;
    };
    const float* cos = angles_at(op_.cosines_input(), scratch);
    const float* sin = angles_at(op_.cosines_input() + 1, scratch + padded(angles));
    for (int64_t row = 0; row < count; ++row)
      turn_row(rows + row * padded(depth_), cos, sin, angles, op_.is_interleaved);
  }

  void store(const ir::PageTable& table, const Tile& tile) const {
    const int64_t head = tile.index / stored_.count();
    const Range tokens = stored_[tile.index % stored_.count()];
    float* row = tile.scratch + row_offset_;
    for (int64_t token = tokens.begin; token < tokens.begin + tokens.size; ++token) {
      const std::optional<ir::PageTable::Slot> slot = table.own_slot(token);
      if (!slot) continue;
      simd().load(matrix_at(inputs_[kKeys], ir::Extents{token}).at(head, 0), 1, depth_, row, 0);
      turn(token, row, 1, tile.scratch);
      keys_.store(row, head, *slot);
      simd().load(matrix_at(inputs_[kValues], ir::Extents{token}).at(head, 0), 1, width_, row, 0);
      values_.store(row, head, *slot);
    }
  }

  void for_each_run(const ir::PageTable& table, int64_t cell, const auto& visit) const {
    const Range tokens = groups_[cell % groups_.count()];
    for (int64_t token = tokens.begin, end = token + tokens.size; token < end;) {
      Run run{{token, 1}, cell / groups_.count(), table.sequence_of(token), table.seen_by(token)};
      // Each token of a run sees one position more, so no slot between those that they see is left unwritten.
      for (++token; token < end && table.sequence_of(token) == run.sequence &&
                    table.seen_by(token).end == run.seen.end + 1;
           ++token) {
        ++run.tokens.size;
        ++run.seen.end;
      }
      visit(run);
    }
  }

  void attend(const ir::PageTable& table, const Run& run, const Tile& tile) const {
    const Range chunks = run.chunks().share(tile.index % parts_, parts_);
    float* queries = tile.scratch + queries_offset_;
    const int64_t token_floats = members_ * padded(depth_);
    for (int64_t i = 0; i < run.tokens.size; ++i) {
      simd().load(matrix_at(inputs_[kQueries], ir::Extents{run.tokens.begin + i, run.head}), members_, depth_,
                  queries + i * token_floats, padded(depth_));
      turn(run.tokens.begin + i, queries + i * token_floats, members_, tile.scratch);
    }
    for (int64_t query = 0; keys_.has_scales() && query < run.tokens.size * members_; ++query) {
      float* row = queries + query * padded(depth_);
      simd().integers.rotate_row(row, depth_, row);
    }
    simd().scale(queries, run.tokens.size * token_floats, static_cast<float>(op_.scale));

    if (parts_ == 1) {
      return conclude(run, tile.scratch, [&](int64_t chunk) {
        return attend_to_chunk(table, run, chunk, partials_at(tile.scratch + partials_offset_), tile.scratch);
      });
    }
    for (int64_t chunk = chunks.begin; chunk < chunks.begin + chunks.size; ++chunk)
      attend_to_chunk(table, run, chunk, shared_partials(run, chunk, tile), tile.scratch);
  }

  // Multiplies each query's scores or weights by the scales of the pool's codes.
  void apply_scales(const CachePool& pool, const ChunkSlots& slots, int64_t queries, float* scratch) const {
    if (!pool.has_scales()) return;
    float* scores = scratch + scores_offset_;
    std::fill_n(scratch, padded(slots.end), 0.0F);
    pool.load_scales(slots, scratch);
    multiply_(Lanes::of(scores, kScoreStride), Lanes::of(scratch, 0), {}, queries, padded(slots.end), scores,
              kScoreStride);
  }

  // While it reads the keys it fetches their values, and while it reads those, the next chunk's keys.
  Partials attend_to_chunk(const ir::PageTable& table, const Run& run, int64_t chunk,
                           const Partials& partials, float* scratch) const {
    const int64_t first = chunk * kKeyChunk;
    const Positions seen{std::max(first, run.seen.begin), std::min(first + kKeyChunk, run.seen.end)};
    const ChunkSlots slots(table, run.head, run.sequence, seen);
    const int64_t queries = run.tokens.size * members_;
    float* scores = scratch + scores_offset_;

    CachedChunk keys = keys_.chunk_at(slots, scratch + chunk_offset_);
    values_.fetch_during(keys, slots);
    simd().floats.multiply_keys({queries, scratch + queries_offset_, padded(depth_), keys, slots.first,
                                 slots.end, scores, kScoreStride});
    apply_scales(keys_, slots, queries, scratch);
    if (!op_.scores.empty()) {
      const Matrix block = Matrix::of_floats(scores + slots.first, kScoreStride);
      ProgramInputs inputs(block, {}, {});
      if (op_.has_biases) inputs.add(biases_of(run, seen, scratch + biases_offset_));
      scores_.run(inputs, queries, seen.end - seen.begin, block, scratch);
    }
    weigh(table, run, {first, padded(slots.end)}, scores, partials);
    apply_scales(values_, slots, queries, scratch);

    CachedChunk values = values_.chunk_at(slots, scratch + chunk_offset_);
    if (seen.end < run.seen.end)
      keys_.fetch_during(values, {table, run.head, run.sequence, {seen.end, run.seen.end}});
    for (int64_t query = 0; query < queries; ++query) std::fill_n(partials.sums(query), partials.width, 0.0F);
    for_each_audience(run, seen, [&](Positions shared, Range tokens) {
      const int64_t query = tokens.begin * members_;
      simd().floats.multiply_values({tokens.size * members_, scores + query * kScoreStride, kScoreStride,
                                     values, shared.begin - first, shared.end - first, partials.sums(query),
                                     partials.stride()});
    });
    return partials;
  }

  Matrix biases_of(const Run& run, Positions keys, float* rows) const {
    const ir::TensorView& all = inputs_[kInputCount];
    for (int64_t query = 0; query < run.tokens.size * members_; ++query) {
      const float* own =
          reinterpret_cast<const float*>(all.data) + all.offset_of({run.head, query % members_});
      const int64_t position = run.seen.end - run.tokens.size + query / members_;
      for (int64_t key = keys.begin; key < keys.end; ++key)
        rows[query * kScoreStride + key - keys.begin] =
            own[op_.bias_position(position, key, all.shape[2]) * all.strides[2]];
    }
    return Matrix::of_floats(rows, kScoreStride);
  }

  float reciprocal(const Partials& own, int64_t head, int64_t member) const {
    if (!op_.has_sinks) return 1 / own.total(member);
    const ir::TensorView& sinks = inputs_[op_.sinks_input()];
    return reciprocal_with_sink(own.total(member), own.largest(member),
                                reinterpret_cast<const float*>(sinks.data)[sinks.offset_of({head, member})]);
  }

  // Calls `visit(positions, tokens)` until each of the run's tokens has had just the positions that it sees,
  // in order. A weight of 0 would not keep a NaN from the others.
  void for_each_audience(const Run& run, Positions chunk, const auto& visit) const {
    const int64_t count = run.tokens.size;
    const auto seen_by = [&](int64_t token) {
      const int64_t end = run.seen.end - count + 1 + token;
      return Positions{std::max(chunk.begin, op_.window > 0 ? end - op_.window : 0),
                       std::min(chunk.end, end)};
    };
    const auto offer = [&](Positions positions, Range tokens) {
      if (positions.begin < positions.end) visit(positions, tokens);
    };
    const int64_t begin = seen_by(count - 1).begin;
    const Positions by_all{begin, std::max(begin, seen_by(0).end)};
    for (int64_t token = 0; token < count; ++token)
      offer({seen_by(token).begin, std::min(seen_by(token).end, by_all.begin)}, {token, 1});
    offer(by_all, {0, count});
    for (int64_t token = 0; token < count; ++token) offer({by_all.end, seen_by(token).end}, {token, 1});
  }

  // Turns scores into weights, which are 0 for what a token does not see.
  void weigh(const ir::PageTable& table, const Run& run, Range keys, float* scores,
             const Partials& partials) const {
    const int64_t queries = run.tokens.size * members_;
    for (int64_t i = 0; i < run.tokens.size; ++i) {
      const Positions seen = table.seen_by(run.tokens.begin + i);
      const auto column_of = [&](int64_t position) {
        return std::clamp<int64_t>(position - keys.begin, 0, keys.size);
      };
      for (int64_t query = i * members_; query < (i + 1) * members_; ++query) {
        float* row = scores + query * kScoreStride;
        std::fill(row, row + column_of(seen.begin), -kInfinity);
        std::fill(row + column_of(seen.end), row + keys.size, -kInfinity);
      }
    }
    const Partition blocks{queries, kMostQueries};
    for (int64_t index = 0; index < blocks.count(); ++index) {
      const auto [first, count] = blocks[index];
      std::array<float, kMostQueries> largest;
      std::array<float, kMostQueries> totals;
      largest.fill(-kInfinity);
      simd().exponentiate(RowBlock::in_place(count, keys.size, scores + first * kScoreStride, kScoreStride),
                          largest.data(), totals.data());
      for (int64_t i = 0; i < count; ++i) {
        partials.largest(first + i) = largest[i];
        partials.total(first + i) = totals[i];
      }
    }
  }

  void merge(const Partials& into, const Partials& part) const {
    if (part.total(0) == 0) return;
    if (into.total(0) == 0) return static_cast<void>(std::copy_n(part.data, part.stride(), into.data));
    const Partials& lower = part.largest(0) > into.largest(0) ? into : part;
    const float decay = std::exp(-std::abs(part.largest(0) - into.largest(0)));
    simd().scale(lower.data, lower.width, decay);
    lower.total(0) *= decay;
    add_(Lanes::of(into.data, 0), Lanes::of(part.data, 0), {}, 1, into.width, into.data, 0);
    into.total(0) += part.total(0);
    into.largest(0) = std::max(into.largest(0), part.largest(0));
  }

  // Merges the partials of all the run's chunks, and writes its result.
  void conclude(const Run& run, float* scratch, const auto& partials_of) const {
    const int64_t queries = run.tokens.size * members_;
    const Partials merged = partials_at(scratch + merged_offset_);
    std::fill_n(merged.data, queries * merged.stride(), 0.0F);
    const Range chunks = run.chunks();
    for (int64_t chunk = chunks.begin; chunk < chunks.begin + chunks.size; ++chunk) {
      const Partials partials = partials_of(chunk);
      for (int64_t query = 0; query < queries; ++query) merge(merged.from(query), partials.from(query));
    }
    for (int64_t i = 0; i < run.tokens.size; ++i) {
      const Partials own = merged.from(i * members_);
      const bool sees_any = run.seen.end - run.tokens.size + 1 + i > 0;
      for (int64_t member = 0; sees_any && member < members_; ++member)
        simd().scale(own.sums(member), own.width, reciprocal(own, run.head, member));
      simd().store(own.data, own.stride(), members_, width_,
                   matrix_at(output_, ir::Extents{run.tokens.begin + i, run.head}));
    }
  }

  const ir::PagedAttention& op_;
  VectorProgram scores_;
  Loop add_;
  Loop multiply_;
  CachePool keys_;
  CachePool values_;

  std::span<const ir::TensorView> inputs_;
  ir::TensorView output_;
  int64_t heads_ = 0;
  int64_t members_ = 0;
  int64_t depth_ = 0;
  int64_t width_ = 0;
  int64_t most_chunks_ = 0;

  Partition stored_;   // Of the tokens.
  Partition groups_;   // Of the tokens. A cell is a group and a head.
  int64_t parts_ = 1;  // The tiles that share a cell's chunks.
  Partition merged_;   // Of the cells.

  int64_t row_offset_ = 0;
  int64_t queries_offset_ = 0;
  int64_t scores_offset_ = 0;
  int64_t biases_offset_ = 0;
  int64_t chunk_offset_ = 0;
  int64_t partials_offset_ = 0;
  int64_t merged_offset_ = 0;
};

}  // namespace

KernelPointer make_paged_attention(const KernelContext& context) {
  const auto* op = context.step.op.as<ir::PagedAttention>();
  return op && op->scores.fits_float_lanes() ? std::make_unique<PagedAttentionKernel>(context, *op) : nullptr;
}

}  // namespace tilefuse::cpu
