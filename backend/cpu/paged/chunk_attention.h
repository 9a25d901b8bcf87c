// The softmax of a few tokens' queries over one chunk of their sequence's cache.
#pragma once

#include "backend/cpu/paged/cache_pool.h"
#include "backend/cpu/paged/partials.h"
#include "backend/cpu/tiled_kernel.h"
#include "backend/cpu/vector_program.h"

namespace tilefuse::cpu {

// Neighbouring tokens of one sequence, and one head. Each token sees one position more than the one before.
struct TokenRun {
  Range tokens;
  int64_t head;
  int64_t sequence;
  ir::PageTable::Positions seen;  // By any of them.

  // Of the run's index'th token. It is -1 for one that sees nothing.
  int64_t position(int64_t index) const { return seen.end - tokens.size + index; }
  Range chunks() const {
    const int64_t first = seen.begin / CachedChunk::kPositions;
    return {first, ceil_div(seen.end, CachedChunk::kPositions) - first};
  }
};

class ChunkAttention {
 public:
  ChunkAttention(const ir::PagedAttention& op, const InstructionSet& simd, const CachePool& keys,
                 const CachePool& values);

  // The pools must be bound to the same inputs.
  void bind(std::span<const ir::TensorView> inputs, int64_t most_queries, ScratchLayout& scratch);

  // A run's queries go here, in padded rows. `prepare` then readies them for all its chunks.
  float* queries(float* scratch) const { return scratch + queries_offset_; }
  void prepare(const TokenRun& run, float* scratch) const;

  void attend(const ir::PageTable& table, const TokenRun& run, int64_t chunk, const Partials& partials,
              float* scratch) const;

 private:
  using Positions = ir::PageTable::Positions;

  // Where scratch memory has rows of int16, and their scales.
  struct Int16Place {
    int64_t codes;
    int64_t stride;
    int64_t scales;

    static Int16Place take(ScratchLayout& scratch, int64_t rows, int64_t stride);
    Int16Rows in(float* scratch) const;
  };

  Positions seen_by(const TokenRun& run, int64_t index, Positions chunk) const;
  void list_next_keys(const ir::PageTable& table, const TokenRun& run, int64_t position,
                      ReadingOrder& order) const;
  void multiply_keys(const CachedChunk& keys, const ChunkSlots& slots, int64_t queries, float* scratch) const;
  void adjust_scores(const TokenRun& run, Positions seen, float* scratch) const;
  Matrix biases_of(const TokenRun& run, Positions keys, float* rows) const;
  void mask(const TokenRun& run, Positions seen, float filler, float* rows) const;
  void weigh(const TokenRun& run, Positions seen, const Partials& partials, float* scores) const;
  void add_values(const TokenRun& run, Positions seen, const CachedChunk& values, const Partials& partials,
                  const float* weights) const;
  void add_int8_values(const TokenRun& run, Positions seen, const CachedChunk& values,
                       const ChunkSlots& slots, const Partials& partials, float* scratch) const;

  const ir::PagedAttention& op_;
  const InstructionSet& simd_;
  const CachePool& keys_;
  const CachePool& values_;
  VectorProgram scores_;
  Loop multiply_;

  std::span<const ir::TensorView> inputs_;
  int64_t members_ = 0;
  int64_t depth_ = 0;

  int64_t program_offset_ = 0;
  int64_t queries_offset_ = 0;
  int64_t scores_offset_ = 0;
  int64_t biases_offset_ = 0;
  int64_t chunk_offset_ = 0;
  int64_t scales_offset_ = 0;
  Int16Place rounded_queries_{};
  Int16Place rounded_weights_{};
};

}  // namespace tilefuse::cpu
