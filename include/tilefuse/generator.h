#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "tilefuse/plan.h"
#include "tilefuse/session.h"

namespace tilefuse {

/// None of these changes a token.
struct GeneratorOptions {
  SessionOptions session;
  /// The blocks in the pool, which take memory only once they are used. 0 makes room for `max_sequences` of
  /// the longest sequences, within half of the memory that is free.
  int64_t kv_blocks = 0;
  /// The positions in a block. Multiples of 16 are the fastest.
  int64_t kv_block_size = 16;
  /// More sequences than this wait their turn.
  int64_t max_sequences = 64;
  /// The tokens of prompts that one step takes. A longer prompt goes in chunks, while others go on decoding.
  int64_t prompt_chunk = 256;
  /// Guesses up to this many tokens from repeats in a sequence, and verifies them in one step.
  int64_t speculate = 0;
  /// Keeps the blocks of earlier sequences, for later ones that start with the same tokens.
  bool prefix_cache = true;
};

/// What to generate. A sequence's tokens do not depend on what else is being generated, or has been.
struct Request {
  static constexpr int64_t kMostSamples = 1024;
  static constexpr int64_t kMostLogprobs = 20;

  std::vector<int64_t> prompt;
  /// By default 256, or as many as the model and the pool have room for.
  std::optional<int64_t> max_new_tokens = std::nullopt;
  /// The sequence ends with the first of these, which is its last token.
  std::vector<int64_t> stop_tokens = {};
  /// 0 always takes the likeliest token, and then `top_k`, `top_p` and `min_p` do not count.
  double temperature = 0;
  /// Draws only from this many of the likeliest tokens; 0 means all.
  int64_t top_k = 0;
  /// Of those, draws only from the fewest that hold this share of their probability.
  double top_p = 1;
  /// The same request with the same seed gives the same tokens. Without one, each sequence takes a fresh
  /// seed, which its Progress reports.
  std::optional<uint64_t> seed = std::nullopt;
  /// Draws only from the tokens that are at least this share as likely as the likeliest.
  double min_p = 0;

  /// Divides the logit of each token that the prompt or the new tokens hold, or multiplies a negative one.
  double repetition_penalty = 1;
  /// Is taken off the logit of each token that the new tokens hold.
  double presence_penalty = 0;
  /// The same for each time that they hold it.
  double frequency_penalty = 0;
  /// Is added to the logits of these tokens. Minus infinity bans one.
  std::map<int64_t, double> logit_bias = {};
  /// Picks only from these.
  std::optional<std::vector<int64_t>> allowed_tokens = std::nullopt;
  /// Picks each token only once `allow` has given a mask for it. Other sequences go on meanwhile.
  bool is_guided = false;

  /// Reports each new token's log-probability, and this many of the likeliest tokens in its place.
  std::optional<int64_t> logprobs = std::nullopt;
  /// The same for the prompt's tokens, from the second on.
  std::optional<int64_t> prompt_logprobs = std::nullopt;

  /// The sequences to make of this prompt, which they share. Sequence i takes the seed plus i.
  int64_t n = 1;
  /// For an encoder-decoder: one item's inputs to the encoder, or its `encoder_hidden_states`. The axis of
  /// the batch and an attention mask may be left out. The prompt is then what the decoder starts with.
  std::map<std::string, Tensor> encoder_inputs = {};
};

/// Why a sequence has ended. Later releases may add reasons.
enum class Finish {
  kLength,
  kStop,
  kInvalidLogits,  ///< The model gave NaN, or no finite largest logit, as when a float16 cache overflows.
  kFailed,         ///< The model could not run on its tokens, and Progress::error says why. The others go on.
};

/// By the model's own distribution, before any penalty, bias, mask or temperature.
struct TokenLogprob {
  int64_t token = 0;
  double logprob = 0;
  std::vector<std::pair<int64_t, double>> top = {};  ///< The likeliest first.
};

/// What one step did for one sequence.
struct Progress {
  int64_t sequence = 0;
  std::vector<int64_t> tokens;
  std::optional<Finish> finish;
  /// What its tokens are drawn with: the request's seed, or the fresh one. None if it draws nothing, as at a
  /// temperature of 0.
  std::optional<uint64_t> seed = std::nullopt;
  std::string error = {};                          ///< Empty unless it has ended as kFailed.
  std::vector<TokenLogprob> logprobs = {};         ///< For each of `tokens`, if they were asked for.
  std::vector<TokenLogprob> prompt_logprobs = {};  ///< All come with the sequence's first Progress.
  int64_t cached_tokens = 0;                       ///< Those of its prompt that it did not have to compute.
};

/// Totals since the generator was made. A step that does both kinds of work shares its time out by rows.
struct GeneratorStatistics {
  int64_t steps = 0;
  int64_t prompt_tokens = 0;  ///< Those that were computed, or computed again.
  double prompt_seconds = 0;
  int64_t decoded_tokens = 0;  ///< All new tokens but each sequence's first, which comes with its prompt.
  double decode_seconds = 0;
  int64_t drafted_tokens = 0;
  int64_t accepted_tokens = 0;
  int64_t cache_bytes =
      0;  ///< Of all the blocks and slots that have been written to, with every rank's heads.
  int64_t cached_tokens = 0;
  int64_t preemptions = 0;

  /// These four are as of now. Blocks that are kept only for reuse are not in use.
  int64_t running = 0;
  int64_t waiting = 0;
  int64_t blocks = 0;
  int64_t blocks_in_use = 0;
};

/// Generates from a decoder's plan. Sequences may join and leave between any two steps, and any number of
/// threads may share it. With a communicator, all ranks must make the same calls, and a step throws
/// kRankFailure if their requests differ.
class Generator {
 public:
  class Stream;

  explicit Generator(const Plan& plan, const GeneratorOptions& options = {});
  Generator(Generator&&) noexcept;
  Generator& operator=(Generator&&) noexcept;
  ~Generator();

  int64_t vocabulary_size() const;
  /// The most tokens, given and new, that the model and the pool allow one sequence.
  int64_t context_length() const;
  /// Why it generates one sequence at a time. Empty if the plan's cache is paged.
  const std::string& unpaged_reason() const;
  bool takes_encoder_inputs() const;

  /// Gives the number of the request's first sequence, counted from 0; any others follow it. An encoder runs
  /// in this call. A request that can never be met throws, and leaves the generator as it was.
  int64_t add(Request request);
  /// Drops a sequence and frees its blocks, unless it has ended.
  void cancel(int64_t sequence);
  /// Says which tokens a guided sequence may pick next: token t if bit t % 32 of word t / 32 is set.
  void allow(int64_t sequence, std::span<const uint32_t> mask);

  /// Whether every sequence has ended, and `step` has no more to report.
  bool is_idle() const;
  /// Runs the model once. Gives an entry for each sequence from `add` that has new tokens or has ended. If a
  /// stream's steps have made such progress, it gives that instead.
  /// It throws only what is no one sequence's fault, such as a lost rank or GPU.
  std::vector<Progress> step();

  /// For a thread that wants to hear only of its own sequences.
  Stream open_stream();

  GeneratorStatistics statistics() const;

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

/// Some of a generator's sequences. The streams of one generator share its steps: whichever makes a step,
/// each sequence's progress is kept for its own stream. It keeps the generator alive.
class Generator::Stream {
 public:
  Stream(Stream&&) noexcept = default;
  Stream& operator=(Stream&&) = delete;
  ~Stream();

  int64_t add(Request request);
  /// Also drops what has not been read of it.
  void cancel(int64_t sequence);
  /// The destructor does this too.
  void cancel_all();

  /// Whether all its sequences have ended, and been read.
  bool is_idle() const;
  /// Runs the model once, unless there is something to read already.
  void advance();
  std::vector<Progress> read();

 private:
  friend class Generator;
  Stream(std::shared_ptr<Impl> impl, int64_t number) : impl_(std::move(impl)), number_(number) {}

  std::shared_ptr<Impl> impl_;
  int64_t number_;
  bool is_used_ = false;  // Since it was opened, or all was cancelled.
};

}  // namespace tilefuse
