#pragma once

#include <array>
#include <map>

#include "generation/running/encoder.h"
#include "generation/running/runner.h"
#include "generation/running/shortlist.h"
#include "generation/state_layout.h"
#include "ir/paged_inputs.h"
#include "tilefuse/decoder_info.h"

namespace tilefuse::generation {

// The bytes that one block, or one slot, takes in all the states of each kind.
std::map<StateInfo::Kind, int64_t> unit_bytes(const ir::Signature& signature, const DecoderInfo& decoder,
                                              int64_t block_size);

// Runs a plan with the interface of ir/paged_inputs.h.
class PagedRunner final : public Runner {
 public:
  PagedRunner(const std::shared_ptr<const runtime::Shards>& shards, const DecoderInfo& decoder,
              const StateLayout& layout, const runtime::Device& device, const runtime::QueueOptions& options);

  std::expected<ir::TensorView, Error> run(Batch batch) override;
  std::span<const int64_t> shortlisted_tokens() const override {
    return shortlist_ ? shortlist_->tokens() : std::span<const int64_t>();
  }
  const runtime::LocalRanks& ranks() const override { return ranks_; }

  // Those of the first rank here.
  std::vector<ir::TensorView> states() const;

 private:
  using Index = ir::paged::Index;

  void allocate_states(const DecoderInfo& decoder, const runtime::Shards& shards);
  void write_source(const BatchEntry& entry);
  void add_tokens(const BatchEntry& entry, int64_t row);
  ir::Extents add_table(Index index, Batch batch, std::span<const int64_t> BatchEntry::* blocks);
  void bind(Batch batch);

  const ir::Signature& signature_;
  StateLayout layout_;
  runtime::LocalRanks ranks_;
  std::vector<std::unique_ptr<runtime::Accelerator>>
      gpus_;  // For each rank here, unless the plan is for the CPU.
  std::optional<Shortlist> shortlist_;
  std::optional<Entry> project_;
  std::map<std::string, size_t, std::less<>> state_inputs_;  // By name.
  std::vector<std::pair<Index, size_t>> index_inputs_;
  std::vector<std::shared_ptr<std::byte>> state_memory_;
  // They keep their addresses from step to step, so kernels are bound again only when a shape changes.
  std::array<std::vector<int64_t>, ir::paged::kIndexCount> indices_;
  std::vector<std::vector<ir::TensorView>> inputs_;  // For each rank here. Only their states differ.
  GrowingBuffer logit_memory_;
  ir::TensorView logits_;
};

}  // namespace tilefuse::generation
