#include "generation/engine.h"

#include <bit>
#include <chrono>
#include <ranges>

#include "generation/drafts.h"
#include "generation/isolation.h"
#include "runtime/seeds.h"
#include "support/error.h"

namespace tilefuse::generation {
namespace {

constexpr int64_t kUsualPoolPositions = 1 << 17;
constexpr int64_t kUsualNewTokens = 256;

GeneratorOptions settled(GeneratorOptions options) {
  const auto check = [](std::string_view what, int64_t value, int64_t least, int64_t most) {
    if (value < least || value > most)
      fail(ErrorKind::kInvalidArgument, "{} is {}, but must be from {} to {}", what, value, least, most);
  };
  check("the number of blocks", options.kv_blocks, 0, INT32_MAX);
  check("the size of a block", options.kv_block_size, 1, kUsualPoolPositions);
  check("the number of sequences", options.max_sequences, 1, INT32_MAX);
  check("the size of a prompt's chunk", options.prompt_chunk, 1, INT32_MAX);
  check("the number of drafts", options.speculate, 0, kUsualNewTokens);
  if (options.kv_blocks == 0) options.kv_blocks = ceil_div(kUsualPoolPositions, options.kv_block_size);
  return options;
}

// For ranks to compare their requests by.
uint64_t fingerprint_of(const Request& request, int64_t new_tokens) {
  uint64_t hash = 0;
  const auto add = [&](auto... words) { ((hash = ir::split_mix(hash, words)), ...); };
  add(request.prompt.size(), new_tokens, request.top_k, std::bit_cast<uint64_t>(request.temperature),
      std::bit_cast<uint64_t>(request.top_p), request.seed.has_value(), request.seed.value_or(0));
  std::ranges::for_each(request.prompt, add);
  std::ranges::for_each(request.stop_tokens, add);
  return hash;
}

}  // namespace

Engine::Engine(const std::shared_ptr<const runtime::Shards>& shards, const runtime::Device& device,
               const runtime::QueueOptions& queue, const GeneratorOptions& options)
    : limits_(ModelLimits::of(shards->front())),
      options_(settled(options)),
      model_(shards, device, queue, options_.kv_blocks, options_.kv_block_size),
      pool_(options_.kv_blocks) {}

void Engine::check_tokens(std::span<const int64_t> tokens, std::string_view role) const {
  for (const int64_t token : tokens) {
    if (token >= 0 && token < limits_.vocabulary) continue;
    fail(ErrorKind::kInvalidArgument, "the {} {} is outside the vocabulary, which runs from 0 to {}", role,
         token, limits_.vocabulary - 1);
  }
}

int64_t Engine::add(Request request) {
  const int64_t given = std::ssize(request.prompt);
  if (given == 0) fail(ErrorKind::kInvalidArgument, "the prompt is empty");
  check_tokens(request.prompt, "token");
  check_tokens(request.stop_tokens, "stop token");
  const int64_t wanted =
      request.max_new_tokens.value_or(std::clamp<int64_t>(context_length() - given, 1, kUsualNewTokens));
  if (wanted < 0)
    fail(ErrorKind::kInvalidArgument, "the number of new tokens is {}, but must be at least 0", wanted);
  const auto refuse_length = [&](std::string_view limit) {
    fail(ErrorKind::kInvalidArgument, "the prompt's {} tokens and {} new ones are a longer context than {}",
         given, wanted, limit);
  };
  if (wanted > limits_.context - given)
    refuse_length(fmt::format("the model's {} positions", limits_.context));
  if (wanted > pool_positions() - given) {
    refuse_length(fmt::format("the pool's {} positions, in {} blocks of {}", pool_positions(),
                              options_.kv_blocks, options_.kv_block_size));
  }
  if (wanted == 0) empty_requests_.push_back(next_number_);
  waiting_.emplace(next_number_, Sequence{next_number_, fingerprint_of(request, wanted), Sampler(request),
                                          std::move(request.stop_tokens), std::move(request.prompt), given,
                                          given + wanted});
  return next_number_++;
}

void Engine::cancel(int64_t sequence) {
  waiting_.erase(sequence);
  const auto found = std::ranges::find(running_, sequence, &Sequence::number);
  if (found == running_.end()) return;
  pool_.give_back(found->blocks);
  running_.erase(found);
}

// Ranks that picked different tokens would mix them in every later step. So they compare their requests, and
// all take the first rank's fresh seed.
void Engine::agree_on_start(Sequence& sequence) {
  runtime::Communicator* ranks = model_.ranks().outside_ranks();
  runtime::aborting_on_failure(ranks, [&] {
    const bool needs_seed = sequence.sampler.needs_seed();
    uint64_t seed = needs_seed ? runtime::fresh_seed() : 0;
    if (ranks) {
      const auto handshake = runtime::Handshake::of(
          runtime::Handshake::kAnyPlan, "starting sequence {}, whose request has the hash {:016x}",
          sequence.number, sequence.fingerprint);
      seed = std::stoull(ranks->all_gather(handshake, fmt::to_string(seed)).front());
    }
    if (needs_seed) sequence.sampler.set_seed(seed);
  });
}

// In order of arrival, so that a long sequence cannot be passed over for ever.
void Engine::admit() {
  while (!waiting_.empty() && std::ssize(running_) < options_.max_sequences) {
    Sequence& next = waiting_.begin()->second;
    // The last token is never read.
    const int64_t blocks = ceil_div(next.final_length - 1, options_.kv_block_size);
    if (blocks > pool_.available()) return;
    agree_on_start(next);
    next.blocks = pool_.take(blocks);
    running_.push_back(std::move(waiting_.extract(waiting_.begin()).mapped()));
  }
}

// Prompts are read in order of arrival too, so the sequences that are past theirs come first.
void Engine::choose_batch() {
  batch_.clear();
  int64_t room = options_.prompt_chunk;
  for (Sequence& sequence : running_) {
    std::vector<int64_t>& tokens = sequence.tokens;
    tokens.resize(sequence.length);
    int64_t count = 0;
    int64_t logit_count = 0;
    if (sequence.sampled > 0) {
      append_drafts(tokens, std::min(options_.speculate, sequence.final_length - sequence.length - 1));
      count = logit_count = std::ssize(tokens) - sequence.cached;
    } else {
      count = std::min(room, sequence.length - sequence.cached);
      logit_count = sequence.cached + count == sequence.length ? 1 : 0;
      room -= count;
    }
    if (count == 0) return;
    batch_.push_back({sequence.number, sequence.cached, std::span(tokens).subspan(sequence.cached, count),
                      logit_count, sequence.blocks,
                      std::span(tokens).subspan(sequence.length - sequence.sampled, sequence.sampled)});
  }
}

// A draft stands if it is just the token that would have been picked without it.
Progress Engine::accept(Sequence& sequence, const BatchEntry& entry, std::span<const float> logits) {
  const int64_t end = entry.first_position + std::ssize(entry.tokens);
  for (int64_t position = entry.first_position; position < end; ++position)
    pool_.note_written(sequence.blocks[position / options_.kv_block_size]);

  Progress progress{.sequence = sequence.number, .seed = sequence.sampler.seed()};
  for (int64_t row = 0; row < entry.logit_count && !progress.finish; ++row) {
    if (row > 0 && entry.tokens[row] != progress.tokens.back()) break;
    const size_t width = logits.size() / entry.logit_count;
    const std::optional<int64_t> token =
        sequence.sampler.pick(logits.subspan(row * width, limits_.candidates));
    if (!token) {
      progress.finish = Finish::kInvalidLogits;
      break;
    }
    progress.tokens.push_back(*token);
    statistics_.accepted_tokens += row > 0 ? 1 : 0;
    if (sequence.length + row + 1 == sequence.final_length) progress.finish = Finish::kLength;
    if (std::ranges::contains(sequence.stop_tokens, *token)) progress.finish = Finish::kStop;
  }

  if (sequence.sampled > 0) {
    statistics_.drafted_tokens += entry.logit_count - 1;
    statistics_.decoded_tokens += std::ssize(progress.tokens);
  } else {
    statistics_.prompt_tokens += std::ssize(entry.tokens);
  }
  sequence.tokens.resize(sequence.length);
  sequence.tokens.insert(sequence.tokens.end(), progress.tokens.begin(), progress.tokens.end());
  sequence.length = std::ssize(sequence.tokens);
  sequence.sampled = std::ssize(progress.tokens);
  sequence.cached = entry.logit_count > 0 ? sequence.length - 1 : end;
  return progress;
}

// Nothing is accepted until every run has been made, so an error that is thrown loses no token.
std::vector<Progress> Engine::run_batch() {
  std::vector<Progress> news;
  const auto take = [&](Sequence& sequence, const BatchEntry& entry, std::span<const float> logits) {
    if (Progress progress = accept(sequence, entry, logits); !logits.empty())
      news.push_back(std::move(progress));
  };
  const std::expected<ir::TensorView, Error> logits = model_.run(batch_);
  if (logits) {
    LogitRows rows(*logits);
    for (auto [sequence, entry] : std::views::zip(running_, batch_)) take(sequence, entry, rows.take(entry));
    return news;
  }
  const std::vector<EntryResult> results = isolate_failures(model_, batch_, logits.error());
  for (auto [sequence, entry, result] : std::views::zip(running_, batch_, results)) {
    if (result) {
      take(sequence, entry, *result);
    } else {
      news.push_back({sequence.number, {}, Finish::kFailed, sequence.sampler.seed(), result.error()});
    }
  }
  return news;
}

std::vector<Progress> Engine::step() {
  model_.ranks().check_process();
  const auto start = std::chrono::steady_clock::now();
  std::vector<Progress> news;
  for (const int64_t number : std::exchange(empty_requests_, {})) {
    if (const auto found = waiting_.find(number); found != waiting_.end())
      news.push_back({number, {}, Finish::kLength, found->second.sampler.seed()});
  }
  if (news.empty() && !is_idle()) {
    admit();
    choose_batch();
    news = run_batch();

    int64_t rows = 0;
    int64_t prompt_rows = 0;
    for (const BatchEntry& entry : batch_) {
      rows += std::ssize(entry.tokens);
      prompt_rows += entry.sampled.empty() ? std::ssize(entry.tokens) : 0;
    }
    const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    const double prompt_share = static_cast<double>(prompt_rows) / static_cast<double>(rows);
    statistics_.prompt_seconds += seconds * prompt_share;
    statistics_.decode_seconds += seconds * (1 - prompt_share);
    ++statistics_.steps;
  }
  for (const Progress& progress : news) {
    if (progress.finish) cancel(progress.sequence);
  }
  return news;
}

GeneratorStatistics Engine::statistics() const {
  GeneratorStatistics statistics = statistics_;
  for (const ir::TensorView& pool : model_.pools())
    statistics.cache_bytes += ir::bytes_of(pool.type, pool.count() / options_.kv_blocks) * pool_.written();
  return statistics;
}

}  // namespace tilefuse::generation
