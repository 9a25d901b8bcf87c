#include "generation/running/shortlist.h"

#include <algorithm>

namespace tilefuse::generation {
namespace {

// 0 if an entry needs all its logits, or more than a GPU finds quickly.
int64_t length_for(Batch batch) {
  int64_t length = 0;
  for (const BatchEntry& entry : batch) {
    if (entry.logit_count == 0) continue;
    if (entry.likeliest == 0 || entry.likeliest > runtime::Accelerator::kMostLargest) return 0;
    length = std::max(length, entry.likeliest);
  }
  return length;
}

}  // namespace

std::byte* Shortlist::reserve(Batch batch, const ir::Extents& shape) {
  length_ = std::min({length_for(batch), vocabulary_, shape[1]});
  logits_.resize(shape[0] * length_);
  tokens_.resize(logits_.size());
  if (length_ == 0) return nullptr;
  return memory_.reserve(ir::byte_count(ElementType::kFloat32, shape),
                         [&](int64_t bytes) { return gpu_.allocate(bytes); });
}

ir::TensorView Shortlist::take(const ir::TensorView& logits) {
  if (length_ == 0) return logits;
  gpu_.find_largest(logits.narrowed(1, 0, std::min(vocabulary_, logits.shape[1])), length_, logits_, tokens_);
  return ir::TensorView::dense(ElementType::kFloat32, {logits.shape[0], length_}, logits_.data());
}

}  // namespace tilefuse::generation
