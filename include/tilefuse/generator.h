#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tilefuse/plan.h"
#include "tilefuse/session.h"

namespace tilefuse {

/// None of these changes a token.
struct GeneratorOptions {
  SessionOptions session;
  /// The blocks in the pool, which take memory only once they are used. 0 makes room for 131,072 positions.
  int64_t kv_blocks = 0;
  /// The positions in a block. Multiples of 16 are the fastest.
  int64_t kv_block_size = 16;
  /// More sequences than this wait their turn.
  int64_t max_sequences = 64;
  /// The tokens of prompts that one step takes. A longer prompt goes in chunks, while others go on decoding.
  int64_t prompt_chunk = 256;
  /// Guesses up to this many tokens from repeats in a sequence, and verifies them in one step.
  int64_t speculate = 0;
};

/// One sequence to generate. Its tokens do not depend on what else is being generated.
struct Request {
  std::vector<int64_t> prompt;
  /// By default 256, or as many as the model and the pool have room for.
  std::optional<int64_t> max_new_tokens = std::nullopt;
  /// The sequence ends with the first of these, which is its last token.
  std::vector<int64_t> stop_tokens = {};
  /// 0 always takes the likeliest token, and then the rest does not count.
  double temperature = 0;
  /// Draws only from this many of the likeliest tokens; 0 means all.
  int64_t top_k = 0;
  /// Of those, draws only from the fewest that hold this share of their probability.
  double top_p = 1;
  /// The same request with the same seed gives the same tokens. Without one, each sequence takes a fresh
  /// seed, which its Progress reports.
  std::optional<uint64_t> seed = std::nullopt;
};

/// Why a sequence has ended. Later releases may add reasons.
enum class Finish {
  kLength,
  kStop,
  kInvalidLogits,  ///< The model gave NaN, or no finite largest logit, as when a float16 cache overflows.
  kFailed,         ///< The model could not run on its tokens, and Progress::error says why. The others go on.
};

/// What one step did for one sequence.
struct Progress {
  int64_t sequence = 0;
  std::vector<int64_t> tokens;
  std::optional<Finish> finish;
  /// What its tokens are drawn with: the request's seed, or the fresh one. None if it draws nothing, as at a
  /// temperature of 0.
  std::optional<uint64_t> seed = std::nullopt;
  std::string error = {};  ///< Empty unless it has ended as kFailed.
};

/// Totals since the generator was made. A step that does both kinds of work shares its time out by rows.
struct GeneratorStatistics {
  int64_t steps = 0;
  int64_t prompt_tokens = 0;
  double prompt_seconds = 0;
  int64_t decoded_tokens = 0;  ///< All new tokens but each sequence's first, which comes with its prompt.
  double decode_seconds = 0;
  int64_t drafted_tokens = 0;
  int64_t accepted_tokens = 0;
  int64_t cache_bytes = 0;  ///< Of all the blocks that have been written to, with every rank's heads.
};

/// Generates from a plan that was compiled with a paged cache. Threads that share it take turns. Sequences
/// may join and leave between any two steps. With a communicator, all ranks must make the same calls, and a
/// step throws kRankFailure if their requests differ.
class Generator {
 public:
  explicit Generator(const Plan& plan, const GeneratorOptions& options = {});
  Generator(Generator&&) noexcept;
  Generator& operator=(Generator&&) noexcept;
  ~Generator();

  int64_t vocabulary_size() const;
  /// The most tokens, given and new, that the model and the pool allow one sequence.
  int64_t context_length() const;

  /// Gives the sequence's number, counted from 0. It starts once the pool has room for all of it. A request
  /// that can never be met throws, and leaves the generator as it was.
  int64_t add(Request request);
  /// Drops a sequence and frees its blocks, unless it has ended.
  void cancel(int64_t sequence);

  /// Whether every sequence has ended.
  bool is_idle() const;
  /// Runs the model once. Gives an entry for each sequence that has new tokens or has ended.
  /// It throws only what is no one sequence's fault, such as a lost rank or GPU.
  std::vector<Progress> step();

  GeneratorStatistics statistics() const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace tilefuse
