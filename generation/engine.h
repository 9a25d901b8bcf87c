#pragma once

#include <list>
#include <map>

#include "generation/block_pool.h"
#include "generation/paged_model.h"
#include "generation/sampler.h"
#include "tilefuse/generator.h"

namespace tilefuse::generation {

// Decides which sequences take part in each step, and with which tokens. See tilefuse/generator.h.
//
// A sequence starts only once it has blocks for all its tokens. So none is ever evicted or computed twice,
// and as blocks take no memory until they are written, that costs nothing but a larger count of them.
class Engine {
 public:
  Engine(const std::shared_ptr<const runtime::Shards>& shards, const runtime::Device& device,
         const runtime::QueueOptions& queue, const GeneratorOptions& options);

  int64_t vocabulary_size() const { return limits_.vocabulary; }
  int64_t context_length() const { return std::min(limits_.context, pool_positions()); }

  int64_t add(Request request);
  void cancel(int64_t sequence);
  bool is_idle() const { return running_.empty() && waiting_.empty(); }
  std::vector<Progress> step();

  GeneratorStatistics statistics() const;
  const PagedModel& model() const { return model_; }

 private:
  struct Sequence {
    int64_t number;
    uint64_t fingerprint;  // Of its request.
    Sampler sampler;
    std::vector<int64_t> stop_tokens;
    std::vector<int64_t> tokens;  // During a step, drafts follow the first `length`.
    int64_t length;
    int64_t final_length;
    int64_t cached = 0;   // The positions whose keys and values are in the blocks.
    int64_t sampled = 0;  // The tokens that the last step added.
    std::vector<int64_t> blocks = {};
  };

  int64_t pool_positions() const { return options_.kv_blocks * options_.kv_block_size; }
  void check_tokens(std::span<const int64_t> tokens, std::string_view role) const;
  void agree_on_start(Sequence& sequence);
  void admit();
  void choose_batch();
  std::vector<Progress> run_batch();
  Progress accept(Sequence& sequence, const BatchEntry& entry, std::span<const float> logits);

  ModelLimits limits_;
  GeneratorOptions options_;
  PagedModel model_;
  BlockPool pool_;
  std::map<int64_t, Sequence> waiting_;  // By number, which is their order of arrival.
  std::vector<int64_t> empty_requests_;  // Those of them that ask for no token.
  std::list<Sequence> running_;
  std::vector<BatchEntry> batch_;  // For the first of those running.
  int64_t next_number_ = 0;
  GeneratorStatistics statistics_;
};

}  // namespace tilefuse::generation
