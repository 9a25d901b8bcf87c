// A tile is a few tokens' queries for one head. They meet the keys in chunks at fixed positions. Each chunk
// gives a softmax of its own, and these are merged in order. So a token's bits depend neither on its
// neighbours nor on the blocks, and where tiles are few, the chunks can be shared out between threads.
#include "ir/ops/paged_attention.h"

#include <fmt/format.h>

#include <cmath>
#include <limits>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/sinks.h"
#include "backend/cpu/tiling.h"
#include "backend/cpu/vector_program.h"

namespace tilefuse::cpu {
namespace {

using enum ir::PagedAttention::Input;
using Positions = ir::PageTable::Positions;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int64_t kKeyChunk = 256;
// A block may end within a panel, and its product is written in whole ones.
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
        add_(context.simd.find_loop(ir::Function::kAdd, ElementType::kFloat32)) {}

  void run(const Tile& tile) const override {
    const ir::PageTable table(op_, inputs_);
    if (tile.phase == kStore) return store(table, stored_[tile.index], tile.scratch);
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
    stored_ = {inputs_[kSlots].shape[0], kPanel};
    merged_ = Partition::even(parts_ > 1 ? cells : 0, kMergesPerTile / (queries * most_chunks_ + 1));

    const int64_t stride = partials_at(nullptr).stride();
    const int64_t widest = padded(std::max(depth_, width_));
    ScratchLayout scratch;
    scratch.take(std::max(scores_.scratch_floats(), widest));
    queries_offset_ = scratch.take(queries * padded(depth_));
    scores_offset_ = scratch.take(queries * kScoreStride);
    biases_offset_ = scratch.take(op_.has_biases ? queries * kScoreStride : 0);
    block_offset_ = scratch.take(kKeyChunk * widest);
    partials_offset_ = scratch.take(queries * stride);
    merged_offset_ = scratch.take(queries * stride);
    return {{stored_.count(), cells * parts_, merged_.count()},
            scratch.size(),
            parts_ > 1 ? heads_ * most_chunks_ * tokens * members_ * stride : 0};
  }

  Partials partials_at(float* memory) const { return {memory, padded(width_)}; }

  Partials shared_partials(const Run& run, int64_t chunk, const Tile& tile) const {
    return partials_at(tile.workspace)
        .from(((run.head * most_chunks_ + chunk) * groups_.extent + run.tokens.begin) * members_);
  }

  // From a slot on: keys as [depth, positions], and values as [positions, width].
  Matrix pooled(size_t pool, int64_t head, ir::PageTable::Slot slot) const {
    const ir::TensorView& view = inputs_[pool];
    const ir::Extents& strides = view.strides;
    return Matrix{view.data, view.type, 8 * ir::bytes_of(view.type), strides[2], strides[3]}.moved(
        head * strides[0] + slot.block * strides[1] + slot.offset * strides[pool == kKeyPool ? 3 : 2]);
  }

  void store(const ir::PageTable& table, Range tokens, float* row) const {
    for (int64_t token = tokens.begin; token < tokens.begin + tokens.size; ++token) {
      const std::optional<ir::PageTable::Slot> slot = table.own_slot(token);
      if (!slot) continue;
      const Matrix keys = matrix_at(inputs_[kKeys], ir::Extents{token});
      const Matrix values = matrix_at(inputs_[kValues], ir::Extents{token});
      for (int64_t head = 0; head < heads_; ++head) {
        simd().load(keys.at(head, 0), 1, depth_, row, 0);
        simd().store(row, 0, 1, depth_, pooled(kKeyPool, head, *slot).transposed());
        simd().load(values.at(head, 0), 1, width_, row, 0);
        simd().store(row, 0, 1, width_, pooled(kValuePool, head, *slot));
      }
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

  // Calls `visit(slot, positions)` for each part of these positions that lies in one block.
  static void for_each_block(const ir::PageTable& table, const Run& run, Positions keys, const auto& visit) {
    for (int64_t position = keys.begin; position < keys.end;) {
      const ir::PageTable::Slot slot = table.slot_of(run.sequence, position);
      const Range piece{position, std::min(table.block_size() - slot.offset, keys.end - position)};
      visit(slot, piece);
      position += piece.size;
    }
  }

  // The inner loop reads whole panels, so a block that has no room for that is copied.
  Matrix readable(const Matrix& block, int64_t rows, int64_t columns, int64_t room, float* scratch) const {
    if (padded(columns) <= room && block.column_stride == 1 && block.type != ElementType::kBfloat16)
      return block;
    simd().load(block, rows, columns, scratch + block_offset_, padded(columns));
    return Matrix::of_floats(scratch + block_offset_, padded(columns));
  }

  // While it reads the keys it fetches their values, and while it reads those, the next chunk's keys.
  Partials attend_to_chunk(const ir::PageTable& table, const Run& run, int64_t chunk,
                           const Partials& partials, float* scratch) const {
    const int64_t first = chunk * kKeyChunk;
    const Positions keys{std::max(first, run.seen.begin), std::min(first + kKeyChunk, run.seen.end)};
    const int64_t queries = run.tokens.size * members_;
    float* scores = scratch + scores_offset_;

    for_each_block(table, run, keys, [&](ir::PageTable::Slot slot, Range piece) {
      const Matrix block = readable(pooled(kKeyPool, run.head, slot), depth_, piece.size,
                                    table.block_size() - slot.offset, scratch);
      simd().floats.multiply_cached({queries, padded(piece.size) / kPanel, depth_, scratch + queries_offset_,
                                     padded(depth_), block, scores + (piece.begin - first), kScoreStride,
                                     /*continues=*/false, pooled(kValuePool, run.head, slot).data});
    });
    if (!op_.scores.empty()) {
      const Matrix block = Matrix::of_floats(scores + (keys.begin - first), kScoreStride);
      ProgramInputs inputs(block, {}, {});
      if (op_.has_biases) inputs.add(biases_of(run, keys, scratch + biases_offset_));
      scores_.run(inputs, queries, keys.end - keys.begin, block, scratch);
    }
    weigh(table, run, {first, padded(keys.end - first)}, scores, partials);

    for (int64_t query = 0; query < queries; ++query) std::fill_n(partials.sums(query), partials.width, 0.0F);
    for_each_audience(run, keys, [&](Positions shared, Range tokens) {
      const int64_t query = tokens.begin * members_;
      for_each_block(table, run, shared, [&](ir::PageTable::Slot slot, Range piece) {
        const Matrix block =
            readable(pooled(kValuePool, run.head, slot), piece.size, width_, width_, scratch);
        const int64_t later = piece.begin + kKeyChunk;
        const std::byte* next = later < run.seen.end
                                    ? pooled(kKeyPool, run.head, table.slot_of(run.sequence, later)).data
                                    : block.data;
        simd().floats.multiply_cached({tokens.size * members_, partials.width / kPanel, piece.size,
                                       scores + query * kScoreStride + (piece.begin - first), kScoreStride,
                                       block, partials.sums(query), partials.stride(), /*continues=*/true,
                                       next});
      });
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
    const ir::TensorView& sinks = inputs_.back();
    return reciprocal_with_sink(own.total(member), own.largest(member),
                                reinterpret_cast<const float*>(sinks.data)[sinks.offset_of({head, member})]);
  }

  // Calls `visit(positions, tokens)` with the run's tokens that see those positions. A weight of 0 would not
  // keep a NaN from the others.
  void for_each_audience(const Run& run, Positions keys, const auto& visit) const {
    const int64_t count = run.tokens.size;
    const int64_t first_end = run.seen.end - count + 1;
    for (int64_t position = keys.begin; position < keys.end;) {
      const int64_t first = std::max<int64_t>(position + 1 - first_end, 0);
      const int64_t end = op_.window > 0 ? std::min(count, position + 1 - first_end + op_.window) : count;
      const int64_t next = end - first == count ? std::min(keys.end, first_end) : position + 1;
      visit(Positions{std::exchange(position, next), next}, Range{first, end - first});
    }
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

  int64_t queries_offset_ = 0;
  int64_t scores_offset_ = 0;
  int64_t biases_offset_ = 0;
  int64_t block_offset_ = 0;
  int64_t partials_offset_ = 0;
  int64_t merged_offset_ = 0;
};

}  // namespace

KernelPointer make_paged_attention(const KernelContext& context) {
  const auto* op = context.step.op.as<ir::PagedAttention>();
  return op && op->scores.fits_float_lanes() ? std::make_unique<PagedAttentionKernel>(context, *op) : nullptr;
}

}  // namespace tilefuse::cpu
