#pragma once

#include "generation/batch.h"
#include "runtime/local_ranks.h"

namespace tilefuse::generation {

// Turns one decoding step's inputs into the next one's, in place, by an AdvanceStep.
class Advancer {
 public:
  Advancer(const runtime::Device& device, int64_t block_size);

  // `inputs` are those of ir/paged_inputs.h. Every entry must have the same number of tokens, in this step
  // and in the last.
  void advance(Batch batch, std::span<const ir::TensorView> inputs);

 private:
  runtime::LocalRanks plain_;
  runtime::LocalRanks speculative_;
  std::vector<int64_t> sampled_;
  std::vector<int64_t> drafts_;
  std::vector<int64_t> accepted_;
};

}  // namespace tilefuse::generation
