#pragma once

#include <expected>
#include <utility>

#include "generation/batch.h"
#include "runtime/local_ranks.h"

namespace tilefuse::generation {

// Turns a batch into a run of a plan. It owns the memory of the states.
class Runner {
 public:
  virtual ~Runner() = default;

  // Gives a row for each logit that the batch asks for, valid until the next call, or else the error that the
  // batch has caused. Any of its entries may then be run again. Throws what is not the batch's fault.
  virtual std::expected<ir::TensorView, Error> run(Batch batch) = 0;
  // If no entry needs all its logits, a run may give just the largest of each row, in the order of their
  // tokens. These are those tokens. They are empty after a run that has given whole rows.
  virtual std::span<const int64_t> shortlisted_tokens() const { return {}; }
  virtual const runtime::LocalRanks& ranks() const = 0;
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

}  // namespace tilefuse::generation
