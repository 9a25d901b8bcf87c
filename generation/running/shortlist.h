#pragma once

#include <vector>

#include "generation/batch.h"
#include "runtime/accelerator.h"

namespace tilefuse::generation {

// Leaves a run's logits on the GPU where the batch allows that, and brings back only the largest of each row.
class Shortlist {
 public:
  // Tokens from `vocabulary` on are padding.
  Shortlist(runtime::Accelerator& gpu, int64_t vocabulary) : gpu_(gpu), vocabulary_(vocabulary) {}

  // Memory on the GPU for the batch's logits, or null if the host needs them all.
  std::byte* reserve(Batch batch, const ir::Extents& shape);
  // What the host gets of the logits that a run has written. It is valid until the next call.
  ir::TensorView take(const ir::TensorView& logits);
  std::span<const int64_t> tokens() const { return tokens_; }

 private:
  runtime::Accelerator& gpu_;
  int64_t vocabulary_;
  GrowingBuffer memory_;
  int64_t length_ = 0;  // Of each row's list, or 0 if there are none.
  std::vector<float> logits_;
  std::vector<int64_t> tokens_;
};

}  // namespace tilefuse::generation
