#pragma once

#include <array>
#include <expected>
#include <utility>

#include "generation/advancer.h"
#include "ir/paged_inputs.h"

namespace tilefuse::generation {

// What a generator needs to know of a plan.
struct ModelLimits {
  int64_t vocabulary;
  // The number of tokens that can be picked. The logits may be padded, or lack some of the embedding's rows.
  int64_t candidates;
  int64_t context;

  // Throws kInvalidArgument unless the plan has a paged cache.
  static ModelLimits of(const runtime::Plan& plan);
};

// Hands out the logits of a run to the entries of its batch, in their order.
class LogitRows {
 public:
  explicit LogitRows(const ir::TensorView& logits)
      : next_(reinterpret_cast<const float*>(logits.data)), width_(logits.shape[1]) {}

  std::span<const float> take(const BatchEntry& entry) {
    const int64_t count = entry.logit_count * width_;
    return {std::exchange(next_, next_ + count), static_cast<size_t>(count)};
  }

 private:
  const float* next_;
  int64_t width_;
};

// A plan with a paged cache, its pools, and the tensors of its current step.
class PagedModel {
 public:
  // The plans must have passed ModelLimits::of.
  PagedModel(const std::shared_ptr<const runtime::Shards>& shards, const runtime::Device& device,
             const runtime::QueueOptions& options, int64_t blocks, int64_t block_size);

  // Gives a row for each logit that the batch asks for, valid until the next call, or else the error that the
  // batch has caused. Any of its entries may then be run again. Throws what is not the batch's fault.
  std::expected<ir::TensorView, Error> run(Batch batch);

  const runtime::LocalRanks& ranks() const { return ranks_; }

  // Those of the first rank here.
  std::span<const ir::TensorView> pools() const {
    return std::span(inputs_.front()).subspan(ir::paged::kFirstPool);
  }
  // The steps whose inputs came from AdvanceStep.
  int64_t advanced_steps() const { return advanced_steps_; }

 private:
  bool goes_on_as_before(Batch batch) const;
  void stage(Batch batch);

  int64_t block_size_;
  runtime::LocalRanks ranks_;
  Advancer advancer_;
  std::vector<std::shared_ptr<std::byte>> pool_memory_;
  std::array<std::vector<int64_t>, ir::paged::kFirstPool> indices_;
  std::vector<std::vector<ir::TensorView>> inputs_;  // For each rank here. Only their pools differ.
  GrowingBuffer logit_memory_;
  ir::TensorView logits_;

  // The sequences of the last step, if it succeeded and each had `steady_width_` tokens and wanted all their
  // logits. Only then can AdvanceStep make the next step's inputs.
  std::vector<int64_t> steady_sequences_;
  int64_t steady_width_ = 0;
  int64_t advanced_steps_ = 0;
};

}  // namespace tilefuse::generation
