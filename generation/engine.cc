#include "generation/engine.h"

#include <chrono>
#include <ranges>

#include "generation/requests.h"
#include "generation/running/isolation.h"
#include "generation/running/paged_runner.h"
#include "generation/running/unpaged_runner.h"
#include "generation/sampling/logits.h"
#include "runtime/seeds.h"
#include "support/error.h"

namespace tilefuse::generation {
namespace {

std::unique_ptr<Runner> make_runner(const std::shared_ptr<const runtime::Shards>& shards,
                                    const Limits& limits, const runtime::Device& device,
                                    const runtime::QueueOptions& queue) {
  if (limits.is_paged())
    return std::make_unique<PagedRunner>(shards, limits.decoder, limits.layout, device, queue);
  return std::make_unique<UnpagedRunner>(shards, device, queue);
}

}  // namespace

Engine::Engine(const std::shared_ptr<const runtime::Shards>& shards,
               const std::optional<DecoderInfo>& decoder, const runtime::Device& device,
               const runtime::QueueOptions& queue, const GeneratorOptions& options)
    : limits_(runtime::aborting_on_failure(
          queue.communicator.get(), [&] { return Limits::of(*shards, decoder, device, queue, options); })),
      runner_(make_runner(shards, limits_, device, queue)),
      encoder_(Encoder::of(runtime::shard_of(*shards, runner_->ranks().first_rank()), device, queue.threads)),
      scheduler_(limits_.layout, limits_.scheduling) {
  limits_.takes_encoder_inputs = encoder_.has_value();
}

std::shared_ptr<const Source> Engine::encode(const Request& request) {
  if (!encoder_) return nullptr;
  runner_->ranks().check_process();
  NamedTensors inputs;
  for (const auto& [name, tensor] : request.encoder_inputs) {
    ir::check_rank(tensor.shape().size());
    inputs[name] = {ir::TensorView::dense(tensor.type(), ir::Extents(tensor.shape()), tensor.bytes().data())};
  }
  auto source = std::make_shared<const Source>(encoder_->encode(inputs));
  const StateLayout& layout = limits_.layout;
  if (layout.has_written_once && source->length() > layout.blocks * layout.block_size)
    fail(ErrorKind::kInvalidArgument,
         "the encoder gives {} positions, which are more than the pool's {} blocks of {}", source->length(),
         layout.blocks, layout.block_size);
  return source;
}

int64_t Engine::add(Request request) {
  const int64_t wanted = check_request(request, limits_);
  const std::shared_ptr<const Source> source = encode(request);
  const int64_t given = std::ssize(request.prompt);
  const uint64_t fingerprint = runner_->ranks().outside_ranks() ? fingerprint_of(request) : 0;
  request.encoder_inputs.clear();  // They may be the caller's memory.
  const auto shared = std::make_shared<const Request>(std::move(request));

  const int64_t first = std::exchange(next_number_, next_number_ + shared->n);
  for (int64_t number = first; number < next_number_; ++number) {
    Sample& sample = samples_.emplace(number, Sample{shared, fingerprint, Sampler(*shared), Steering(shared)})
                         .first->second;
    if (const std::optional<uint64_t> seed = sample.sampler.seed())
      sample.sampler.set_seed(*seed + (number - first));
    if (wanted == 0 && !shared->prompt_logprobs) {
      empty_requests_.push_back(number);
      continue;
    }
    scheduler_.add({.number = number,
                    .tokens = shared->prompt,
                    .length = given,
                    .final_length = given + wanted,
                    .first_logit = shared->prompt_logprobs ? 0 : given - 1,
                    .is_guided = shared->is_guided,
                    .is_paused = shared->is_guided && wanted > 0,
                    .source = source,
                    .source_length = source ? source->length() : 0});
  }
  return first;
}

void Engine::cancel(int64_t sequence) {
  scheduler_.remove(sequence);
  samples_.erase(sequence);
}

void Engine::allow(int64_t sequence, std::span<const uint32_t> mask) {
  Sequence* scheduled = scheduler_.find(sequence);
  if (!scheduled) return;
  if (!scheduled->is_guided)
    fail(ErrorKind::kInvalidArgument, "sequence {} is not guided, so it takes no mask", sequence);
  samples_.at(sequence).steering.allow(mask);
  scheduled->is_paused = false;
}

// Ranks that picked different tokens would mix them in every later step. So they compare their requests, and
// all take the first rank's fresh seed.
void Engine::agree_on_start(int64_t sequence, Sample& sample) {
  runtime::Communicator* ranks = runner_->ranks().outside_ranks();
  runtime::aborting_on_failure(ranks, [&] {
    const bool needs_seed = sample.sampler.needs_seed();
    uint64_t seed = needs_seed ? runtime::fresh_seed() : 0;
    if (ranks) {
      const auto handshake = runtime::Handshake::of(
          runtime::Handshake::kAnyPlan, "starting sequence {}, whose request has the hash {:016x}", sequence,
          sample.fingerprint);
      seed = std::stoull(ranks->all_gather(handshake, fmt::to_string(seed)).front());
    }
    if (needs_seed) sample.sampler.set_seed(seed);
  });
  sample.has_started = true;
}

void Engine::pick(Sample& sample, std::span<const float> logits, std::span<const int64_t> tokens,
                  Progress& progress) {
  const Request& request = *sample.request;
  const std::span<const float> steered = sample.steering.apply(logits, steered_logits_);
  // A mask could hide the model's NaN.
  const bool is_valid = steered.data() == logits.data() || find_largest(logits);
  std::optional<int64_t> token = is_valid ? sample.sampler.pick(steered) : std::nullopt;
  if (token && !tokens.empty()) token = tokens[*token];
  if (!token) {
    const bool is_all_banned = is_valid && steered.data() != logits.data();
    progress.finish = is_all_banned ? Finish::kFailed : Finish::kInvalidLogits;
    if (is_all_banned) progress.error = "no token is allowed";
    return;
  }
  progress.tokens.push_back(*token);
  sample.steering.note_picked(*token);
  if (request.logprobs) progress.logprobs.push_back(logprob_of(logits, *token, *request.logprobs));
  if (std::ranges::contains(request.stop_tokens, *token)) progress.finish = Finish::kStop;
}

Progress Engine::accept(const BatchEntry& entry, std::span<const float> logits,
                        std::span<const int64_t> tokens) {
  const Sequence& sequence = *scheduler_.find(entry.sequence);
  Sample& sample = samples_.at(entry.sequence);
  Progress progress{
      .sequence = entry.sequence, .seed = sample.sampler.seed(), .cached_tokens = sequence.cached_tokens};
  for (int64_t row = 0; row < entry.logit_count && !progress.finish; ++row) {
    const int64_t position = entry.end() - entry.logit_count + row;
    const int64_t width = std::ssize(logits) / entry.logit_count;
    const std::span<const float> own = logits.subspan(row * width, std::min(width, limits_.candidates));
    if (position + 1 < sequence.length) {
      if (find_largest(own)) {
        sample.prompt_logprobs.push_back(
            logprob_of(own, sequence.tokens[position + 1], sample.request->prompt_logprobs.value_or(0)));
      } else {
        progress.finish = Finish::kInvalidLogits;
      }
      continue;
    }
    // A draft stands if it is just the token that would have been picked without it.
    if (position >= sequence.length && sequence.tokens[position] != progress.tokens.back()) break;
    if (sequence.length < sequence.final_length)
      pick(sample, own, tokens.empty() ? tokens : tokens.subspan(row * width), progress);
    if (!progress.finish && sequence.length + std::ssize(progress.tokens) == sequence.final_length)
      progress.finish = Finish::kLength;
  }
  if (progress.finish || !progress.tokens.empty())
    progress.prompt_logprobs = std::exchange(sample.prompt_logprobs, {});
  if (sequence.length > sequence.prompt_length) statistics_.decoded_tokens += std::ssize(progress.tokens);
  statistics_.accepted_tokens += std::max<int64_t>(std::ssize(progress.tokens) - 1, 0);
  scheduler_.advance(entry, progress.tokens);
  return progress;
}

// Nothing is accepted until every run has been made, so an error that is thrown loses no token.
std::vector<Progress> Engine::run(std::span<BatchEntry> batch) {
  std::vector<Progress> news;
  const auto take = [&](const BatchEntry& entry, std::span<const float> logits,
                        std::span<const int64_t> tokens = {}) {
    if (Progress progress = accept(entry, logits, tokens); progress.finish || !progress.tokens.empty())
      news.push_back(std::move(progress));
  };
  for (BatchEntry& entry : batch) entry.likeliest = samples_.at(entry.sequence).likeliest();
  const std::expected<ir::TensorView, Error> logits = runner_->run(batch);
  if (logits) {
    LogitRows rows(*logits);
    std::span<const int64_t> tokens = runner_->shortlisted_tokens();
    for (const BatchEntry& entry : batch) {
      const std::span<const float> own = rows.take(entry);
      take(entry, own, tokens);
      if (!tokens.empty()) tokens = tokens.subspan(own.size());
    }
    return news;
  }
  for (BatchEntry& entry : batch) entry.likeliest = 0;
  const std::vector<EntryResult> results = isolate_failures(*runner_, batch, logits.error());
  for (const auto [entry, result] : std::views::zip(batch, results)) {
    if (result) {
      take(entry, *result);
    } else {
      news.push_back(
          {entry.sequence, {}, Finish::kFailed, samples_.at(entry.sequence).sampler.seed(), result.error()});
    }
  }
  return news;
}

void Engine::count(Batch batch, double seconds) {
  int64_t rows = 0;
  int64_t prompt_rows = 0;
  for (const BatchEntry& entry : batch) {
    rows += std::ssize(entry.tokens);
    prompt_rows += entry.is_decoding ? 0 : std::ssize(entry.tokens);
    statistics_.drafted_tokens += entry.draft_count;
  }
  const double prompt_share = static_cast<double>(prompt_rows) / static_cast<double>(rows);
  statistics_.prompt_tokens += prompt_rows;
  statistics_.prompt_seconds += seconds * prompt_share;
  statistics_.decode_seconds += seconds * (1 - prompt_share);
  ++statistics_.steps;
}

std::vector<Progress> Engine::step() {
  runner_->ranks().check_process();
  const auto start = std::chrono::steady_clock::now();
  std::vector<Progress> news;
  for (const int64_t number : std::exchange(empty_requests_, {})) {
    if (const auto found = samples_.find(number); found != samples_.end())
      news.push_back({number, {}, Finish::kLength, found->second.sampler.seed()});
  }
  if (const std::span<BatchEntry> batch = news.empty() ? scheduler_.schedule() : std::span<BatchEntry>();
      !batch.empty()) {
    for (const BatchEntry& entry : batch) {
      if (Sample& sample = samples_.at(entry.sequence); !sample.has_started)
        agree_on_start(entry.sequence, sample);
    }
    news = run(batch);
    count(batch, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  for (const Progress& progress : news) {
    if (progress.finish) cancel(progress.sequence);
  }
  return news;
}

GeneratorStatistics Engine::statistics() const {
  GeneratorStatistics statistics = statistics_;
  statistics.cached_tokens = scheduler_.cached_tokens();
  statistics.preemptions = scheduler_.preemptions();
  statistics.running = scheduler_.running();
  statistics.waiting = scheduler_.waiting();
  statistics.blocks = limits_.layout.blocks;
  for (const auto& [kind, bytes] : limits_.unit_bytes) {
    const BlockPool& pool = scheduler_.states().pool(kind);
    statistics.cache_bytes += bytes * pool.touched();
    if (kind != StateInfo::Kind::kRecurrent)
      statistics.blocks_in_use = std::max(statistics.blocks_in_use, pool.in_use());
  }
  return statistics;
}

}  // namespace tilefuse::generation
