#pragma once

#include <map>

#include "generation/limits.h"
#include "generation/running/encoder.h"
#include "generation/running/runner.h"
#include "generation/sampling/sampler.h"
#include "generation/sampling/steering.h"

namespace tilefuse::generation {

// The loop: the scheduler chooses a batch, the runner computes its logits, and each sequence picks its tokens
// from them. See tilefuse/generator.h.
class Engine {
 public:
  Engine(const std::shared_ptr<const runtime::Shards>& shards, const std::optional<DecoderInfo>& decoder,
         const runtime::Device& device, const runtime::QueueOptions& queue, const GeneratorOptions& options);

  const Limits& limits() const { return limits_; }

  int64_t add(Request request);
  void cancel(int64_t sequence);
  void allow(int64_t sequence, std::span<const uint32_t> mask);
  bool is_idle() const { return samples_.empty(); }
  std::vector<Progress> step();

  GeneratorStatistics statistics() const;
  const Runner& runner() const { return *runner_; }

 private:
  // What picks one sequence's tokens.
  struct Sample {
    std::shared_ptr<const Request> request;
    uint64_t fingerprint;  // Of that, if there are ranks elsewhere.
    Sampler sampler;
    Steering steering;
    bool has_started = false;
    std::vector<TokenLogprob> prompt_logprobs = {};

    // As in BatchEntry.
    int64_t likeliest() const {
      return request->logprobs || request->prompt_logprobs || steering.is_active() ? 0 : sampler.likeliest();
    }
  };

  std::shared_ptr<const Source> encode(const Request& request);
  void agree_on_start(int64_t sequence, Sample& sample);
  std::vector<Progress> run(std::span<BatchEntry> batch);
  // `tokens` are those of the logits, if these are shortlisted.
  void pick(Sample& sample, std::span<const float> logits, std::span<const int64_t> tokens,
            Progress& progress);
  Progress accept(const BatchEntry& entry, std::span<const float> logits, std::span<const int64_t> tokens);
  void count(Batch batch, double seconds);

  Limits limits_;
  std::unique_ptr<Runner> runner_;
  std::optional<Encoder> encoder_;
  Scheduler scheduler_;
  std::map<int64_t, Sample> samples_;    // By sequence.
  std::vector<int64_t> empty_requests_;  // The sequences that need no run.
  std::vector<float> steered_logits_;
  int64_t next_number_ = 0;
  GeneratorStatistics statistics_;
};

}  // namespace tilefuse::generation
