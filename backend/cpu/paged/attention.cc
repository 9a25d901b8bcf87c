// A tile is a few tokens' queries for one head. They meet the keys in chunks at fixed positions. Each chunk
// gives a softmax of its own, and these are merged in order. So a token's bits depend neither on its
// neighbours nor on the blocks, and where tiles are few, the chunks can be shared out between threads.
#include <fmt/format.h>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/rotary.h"
#include "backend/cpu/kernels/sinks.h"
#include "backend/cpu/paged/chunk_attention.h"
#include "backend/cpu/tiling.h"

namespace tilefuse::cpu {
namespace {

using enum ir::PagedAttention::Input;

constexpr int64_t kKeyChunk = CachedChunk::kPositions;
// More would share the reading of a chunk further, but their scores would crowd it out of the caches.
constexpr int64_t kMostQueries = 48;

class PagedAttentionKernel final : public TiledKernel {
 public:
  PagedAttentionKernel(const KernelContext& context, const ir::PagedAttention& op)
      : TiledKernel(context),
        op_(op),
        keys_(context.simd, /*holds_keys=*/true),
        values_(context.simd, /*holds_keys=*/false),
        attention_(op, context.simd, keys_, values_) {}

  void run(const Tile& tile) const override {
    const ir::PageTable table(op_, inputs_);
    if (tile.phase == kStore) return store(table, tile);
    if (tile.phase == kAttend)
      return for_each_run(table, tile.index / parts_, [&](const TokenRun& run) { attend(table, run, tile); });
    const Range cells = merged_[tile.index];
    for (int64_t cell = cells.begin; cell < cells.begin + cells.size; ++cell) {
      for_each_run(table, cell, [&](const TokenRun& run) {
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
    const int64_t share = ceil_div(tokens * heads_, threads());
    groups_ = {tokens, std::clamp<int64_t>(kMostQueries / members_, 1, std::min(each, share))};
    const int64_t cells = groups_.count() * heads_;
    const int64_t wanted = threads() == 1 ? 1 : 8 * threads();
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
    scratch.take(2 * widest);  // For the rotary embedding.
    row_offset_ = scratch.take(widest);
    attention_.bind(inputs_, queries, scratch);
    partials_offset_ = scratch.take(queries * stride);
    merged_offset_ = scratch.take(queries * stride);
    return {{heads_ * stored_.count(), cells * parts_, merged_.count()},
            scratch.size(),
            parts_ > 1 ? heads_ * most_chunks_ * tokens * members_ * stride : 0};
  }

  Partials partials_at(float* memory) const { return {memory, padded(width_)}; }

  Partials shared_partials(const TokenRun& run, int64_t chunk, const Tile& tile) const {
    return partials_at(tile.workspace)
        .from(((run.head * most_chunks_ + chunk) * groups_.extent + run.tokens.begin) * members_);
  }

  // Rows of one token's queries or keys.
  void apply_rope(int64_t token, float* rows, int64_t count, float* scratch) const {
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
      apply_rotary(rows + row * padded(depth_), cos, sin, angles, op_.is_interleaved);
  }

  void store(const ir::PageTable& table, const Tile& tile) const {
    const int64_t head = tile.index / stored_.count();
    const Range tokens = stored_[tile.index % stored_.count()];
    float* row = tile.scratch + row_offset_;
    for (int64_t token = tokens.begin; token < tokens.begin + tokens.size; ++token) {
      const std::optional<ir::PageTable::Slot> slot = table.own_slot(token);
      if (!slot) continue;
      simd().load(matrix_at(inputs_[kKeys], ir::Extents{token}).at(head, 0), 1, depth_, row, 0);
      apply_rope(token, row, 1, tile.scratch);
      keys_.store(row, head, *slot);
      simd().load(matrix_at(inputs_[kValues], ir::Extents{token}).at(head, 0), 1, width_, row, 0);
      values_.store(row, head, *slot);
    }
  }

  void for_each_run(const ir::PageTable& table, int64_t cell, const auto& visit) const {
    const Range tokens = groups_[cell % groups_.count()];
    for (int64_t token = tokens.begin, end = token + tokens.size; token < end;) {
      TokenRun run{{token, 1}, cell / groups_.count(), table.sequence_of(token), table.seen_by(token)};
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

  void attend(const ir::PageTable& table, const TokenRun& run, const Tile& tile) const {
    const Range chunks = run.chunks().share(tile.index % parts_, parts_);
    float* queries = attention_.queries(tile.scratch);
    const int64_t token_floats = members_ * padded(depth_);
    for (int64_t i = 0; i < run.tokens.size; ++i) {
      simd().load(matrix_at(inputs_[kQueries], ir::Extents{run.tokens.begin + i, run.head}), members_, depth_,
                  queries + i * token_floats, padded(depth_));
      apply_rope(run.tokens.begin + i, queries + i * token_floats, members_, tile.scratch);
    }
    attention_.prepare(run, tile.scratch);

    if (parts_ == 1) {
      const Partials partials = partials_at(tile.scratch + partials_offset_);
      return conclude(run, tile.scratch, [&](int64_t chunk) {
        attention_.attend(table, run, chunk, partials, tile.scratch);
        return partials;
      });
    }
    for (int64_t chunk = chunks.begin; chunk < chunks.begin + chunks.size; ++chunk)
      attention_.attend(table, run, chunk, shared_partials(run, chunk, tile), tile.scratch);
  }

  float reciprocal(const Partials& own, int64_t head, int64_t member) const {
    if (!op_.has_sinks) return 1 / own.total(member);
    const ir::TensorView& sinks = inputs_[op_.sinks_input()];
    return reciprocal_with_sink(own.total(member), own.largest(member),
                                reinterpret_cast<const float*>(sinks.data)[sinks.offset_of({head, member})]);
  }

  // Merges the partials of all the run's chunks, and writes its result.
  void conclude(const TokenRun& run, float* scratch, const auto& partials_of) const {
    const int64_t queries = run.tokens.size * members_;
    const Partials merged = partials_at(scratch + merged_offset_);
    merged.clear(queries);
    const Range chunks = run.chunks();
    for (int64_t chunk = chunks.begin; chunk < chunks.begin + chunks.size; ++chunk) {
      const Partials partials = partials_of(chunk);
      for (int64_t query = 0; query < queries; ++query) merged.merge(query, partials);
    }
    for (int64_t i = 0; i < run.tokens.size; ++i) {
      const Partials own = merged.from(i * members_);
      const bool sees_any = run.position(i) >= 0;
      for (int64_t member = 0; sees_any && member < members_; ++member)
        simd().scale(own.sums(member), own.width, reciprocal(own, run.head, member));
      simd().store(own.data, own.stride(), members_, width_,
                   matrix_at(output_, ir::Extents{run.tokens.begin + i, run.head}));
    }
  }

  const ir::PagedAttention& op_;
  CachePool keys_;
  CachePool values_;
  ChunkAttention attention_;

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
  int64_t partials_offset_ = 0;
  int64_t merged_offset_ = 0;
};

}  // namespace

KernelPointer make_paged_attention(const KernelContext& context) {
  const auto* op = context.step.op.as<ir::PagedAttention>();
  return op && op->scores.fits_float_lanes() ? std::make_unique<PagedAttentionKernel>(context, *op) : nullptr;
}

}  // namespace tilefuse::cpu
