#include "backend/cpu/paged/chunk_attention.h"

#include <limits>

#include "backend/cpu/tiling.h"

namespace tilefuse::cpu {
namespace {

using enum ir::PagedAttention::Input;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int64_t kKeyChunk = CachedChunk::kPositions;
// An odd number of cache lines, so that the rows do not compete for one set.
constexpr int64_t kScoreStride = kKeyChunk + kPanel;

int64_t start_of_chunk(int64_t position) { return position / kKeyChunk * kKeyChunk; }

}  // namespace

ChunkAttention::Int16Place ChunkAttention::Int16Place::take(ScratchLayout& scratch, int64_t rows,
                                                            int64_t stride) {
  return {scratch.take(rows * stride / 2), stride, scratch.take(rows)};
}

Int16Rows ChunkAttention::Int16Place::in(float* scratch) const {
  return {reinterpret_cast<int16_t*>(scratch + codes), stride, scratch + scales};
}

ChunkAttention::ChunkAttention(const ir::PagedAttention& op, const InstructionSet& simd,
                               const CachePool& keys, const CachePool& values)
    : op_(op),
      simd_(simd),
      keys_(keys),
      values_(values),
      scores_(op.scores, simd),
      multiply_(simd.find_loop(ir::Function::kMul, ElementType::kFloat32)) {}

void ChunkAttention::bind(std::span<const ir::TensorView> inputs, int64_t most_queries,
                          ScratchLayout& scratch) {
  inputs_ = inputs;
  members_ = inputs[kQueries].shape[2];
  depth_ = inputs[kQueries].shape[3];
  program_offset_ = scratch.take(scores_.scratch_floats());
  queries_offset_ = scratch.take(most_queries * padded(depth_));
  scores_offset_ = scratch.take(most_queries * kScoreStride);
  biases_offset_ = scratch.take(op_.has_biases ? most_queries * kScoreStride : 0);
  chunk_offset_ = scratch.take(std::max(keys_.scratch_floats(), values_.scratch_floats()));
  if (!keys_.is_int8()) return;
  scales_offset_ = scratch.take(kKeyChunk);
  rounded_queries_ = Int16Place::take(scratch, most_queries, padded(depth_));
  rounded_weights_ = Int16Place::take(scratch, most_queries, kScoreStride);
}

void ChunkAttention::prepare(const TokenRun& run, float* scratch) const {
  const int64_t count = run.tokens.size * members_;
  const int64_t stride = padded(depth_);
  float* rows = queries(scratch);
  simd_.scale(rows, count * stride, static_cast<float>(op_.scale));
  if (!keys_.is_int8()) return;
  for (int64_t query = 0; query < count; ++query)
    simd_.integers.rotate_row(rows + query * stride, depth_, rows + query * stride);
  simd_.int16.round_rows(rows, stride, count, stride, rounded_queries_.in(scratch));
}

void ChunkAttention::attend(const ir::PageTable& table, const TokenRun& run, int64_t chunk,
                            const Partials& partials, float* scratch) const {
  const Positions seen{std::max(chunk * kKeyChunk, run.seen.begin),
                       std::min((chunk + 1) * kKeyChunk, run.seen.end)};
  const ChunkSlots slots(table, run.head, run.sequence, seen);
  const int64_t count = run.tokens.size * members_;

  ReadingOrder order(keys_.lead(slots));
  keys_.list_panels(slots, order);
  values_.list_panels(slots, order);
  list_next_keys(table, run, seen.end, order);

  CachedChunk keys = keys_.chunk_at(slots, scratch + chunk_offset_);
  order.set_upcoming(keys, slots);
  multiply_keys(keys, slots, count, scratch);
  if (!op_.scores.empty()) adjust_scores(run, seen, scratch);
  partials.clear(count);
  weigh(run, seen, partials, scratch + scores_offset_);

  CachedChunk values = values_.chunk_at(slots, scratch + chunk_offset_);
  order.set_upcoming(values, slots);
  if (values_.is_int8()) return add_int8_values(run, seen, values, slots, partials, scratch);
  add_values(run, seen, values, partials, scratch + scores_offset_);
}

// The positions of `chunk` that the run's index'th token sees. If there are none, `end` may be below `begin`.
ChunkAttention::Positions ChunkAttention::seen_by(const TokenRun& run, int64_t index, Positions chunk) const {
  const int64_t end = run.position(index) + 1;
  return {std::max(chunk.begin, op_.window > 0 ? end - op_.window : 0), std::min(chunk.end, end)};
}

// After a run's last chunk, the thread will most likely take the next token.
void ChunkAttention::list_next_keys(const ir::PageTable& table, const TokenRun& run, int64_t position,
                                    ReadingOrder& order) const {
  int64_t sequence = run.sequence;
  Positions next{position, run.seen.end};
  if (const int64_t token = run.tokens.begin + run.tokens.size;
      position == run.seen.end && token < inputs_[kQueries].shape[0]) {
    sequence = table.sequence_of(token);
    next = table.seen_by(token);
  }
  next.end = std::min(next.end, (next.begin / kPanel + order.lead()) * kPanel);
  keys_.list_panels({table, run.head, sequence, next}, order);
}

void ChunkAttention::multiply_keys(const CachedChunk& keys, const ChunkSlots& slots, int64_t queries,
                                   float* scratch) const {
  const auto product_of = [&]<class Rows>(Rows rows) {
    return CachedProduct<Rows>{queries,     rows, keys, slots.first(), slots.end(), scratch + scores_offset_,
                               kScoreStride};
  };
  if (!keys_.is_int8())
    return simd_.floats.multiply_keys(product_of(FloatRows{scratch + queries_offset_, padded(depth_)}));
  keys_.load_scales(slots, scratch + scales_offset_);
  simd_.int16.multiply_keys(product_of(rounded_queries_.in(scratch)), scratch + scales_offset_);
}

void ChunkAttention::adjust_scores(const TokenRun& run, Positions seen, float* scratch) const {
  const Matrix block = Matrix::of_floats(scratch + scores_offset_ + seen.begin % kKeyChunk, kScoreStride);
  ProgramInputs inputs(block, {}, {});
  if (op_.has_biases) inputs.add(biases_of(run, seen, scratch + biases_offset_));
  scores_.run(inputs, run.tokens.size * members_, seen.end - seen.begin, block, scratch + program_offset_);
}

Matrix ChunkAttention::biases_of(const TokenRun& run, Positions keys, float* rows) const {
  const ir::TensorView& all = inputs_[kInputCount];
  for (int64_t query = 0; query < run.tokens.size * members_; ++query) {
    const float* own = reinterpret_cast<const float*>(all.data) + all.offset_of({run.head, query % members_});
    const int64_t position = run.position(query / members_);
    for (int64_t key = keys.begin; key < keys.end; ++key)
      rows[query * kScoreStride + key - keys.begin] =
          own[op_.bias_position(position, key, all.shape[2]) * all.strides[2]];
  }
  return Matrix::of_floats(rows, kScoreStride);
}

// Fills in the columns that each token does not see, up to the end of the last panel.
void ChunkAttention::mask(const TokenRun& run, Positions seen, float filler, float* rows) const {
  const int64_t first = start_of_chunk(seen.begin);
  const int64_t columns = padded(seen.end - first);
  const auto column_of = [&](int64_t position) { return std::clamp<int64_t>(position - first, 0, columns); };
  for (int64_t i = 0; i < run.tokens.size; ++i) {
    const Positions own = seen_by(run, i, seen);
    for (int64_t member = 0; member < members_; ++member, rows += kScoreStride) {
      std::fill(rows, rows + column_of(own.begin), filler);
      std::fill(rows + column_of(own.end), rows + columns, filler);
    }
  }
}

// Turns scores into weights, which are 0 for what a token does not see.
void ChunkAttention::weigh(const TokenRun& run, Positions seen, const Partials& partials,
                           float* scores) const {
  mask(run, seen, -kInfinity, scores);
  const int64_t columns = padded(seen.end - start_of_chunk(seen.begin));
  const Partition blocks{run.tokens.size * members_, RowBlock::kMostRows};
  for (int64_t index = 0; index < blocks.count(); ++index) {
    const auto [query, count] = blocks[index];
    std::array<float, RowBlock::kMostRows> largest;
    std::array<float, RowBlock::kMostRows> totals;
    largest.fill(-kInfinity);
    simd_.exponentiate(RowBlock::in_place(count, columns, scores + query * kScoreStride, kScoreStride),
                       largest.data(), totals.data());
    for (int64_t i = 0; i < count; ++i) {
      partials.largest(query + i) = largest[i];
      partials.total(query + i) = totals[i];
    }
  }
}

// Each token gets just the positions that it sees, in order: a weight of 0 would not keep out a NaN.
void ChunkAttention::add_values(const TokenRun& run, Positions seen, const CachedChunk& values,
                                const Partials& partials, const float* weights) const {
  const int64_t first = start_of_chunk(seen.begin);
  const auto add = [&](Positions positions, Range tokens) {
    if (positions.begin >= positions.end) return;
    const int64_t query = tokens.begin * members_;
    simd_.floats.multiply_values({tokens.size * members_,
                                  {weights + query * kScoreStride, kScoreStride},
                                  values,
                                  positions.begin - first,
                                  positions.end - first,
                                  partials.sums(query),
                                  partials.stride()});
  };
  const int64_t count = run.tokens.size;
  const int64_t begin = seen_by(run, count - 1, seen).begin;
  const Positions by_all{begin, std::max(begin, seen_by(run, 0, seen).end)};
  for (int64_t i = 0; i < count; ++i) {
    const Positions own = seen_by(run, i, seen);
    add({own.begin, std::min(own.end, by_all.begin)}, {i, 1});
  }
  add(by_all, {0, count});
  for (int64_t i = 0; i < count; ++i) add({by_all.end, seen_by(run, i, seen).end}, {i, 1});
}

// A value's scale goes into its weight. Codes are always finite, so here all tokens can take all positions.
void ChunkAttention::add_int8_values(const TokenRun& run, Positions seen, const CachedChunk& values,
                                     const ChunkSlots& slots, const Partials& partials,
                                     float* scratch) const {
  const int64_t queries = run.tokens.size * members_;
  const int64_t columns = padded(slots.end());
  float* scaled = scratch + scores_offset_;
  float* scales = scratch + scales_offset_;
  values_.load_scales(slots, scales);
  multiply_(Lanes::of(scaled, kScoreStride), Lanes::of(scales, 0), {}, queries, columns, scaled,
            kScoreStride);
  mask(run, seen, 0, scaled);  // A scale may be NaN.
  const Int16Rows weights = rounded_weights_.in(scratch);
  simd_.int16.round_rows(scaled, kScoreStride, queries, columns, weights);
  simd_.int16.multiply_values(
      {queries, weights, values, slots.first(), slots.end(), partials.data, partials.stride()});
}

}  // namespace tilefuse::cpu
