#pragma once

#include <algorithm>
#include <cmath>

#include "backend/cpu/simd/vector_loops.h"

namespace tilefuse::cpu {

// For each query, a softmax over some of the keys: the weighted sum of the values, the largest score, and the
// sum of the weights, which are relative to that score.
struct Partials {
  float* data;
  int64_t width;  // Padded.

  int64_t stride() const { return width + kPanel; }
  Partials from(int64_t query) const { return {sums(query), width}; }
  float* sums(int64_t query) const { return data + query * stride(); }
  float& largest(int64_t query) const { return sums(query)[width]; }
  float& total(int64_t query) const { return sums(query)[width + 1]; }

  // Makes them softmaxes over no keys.
  void clear(int64_t queries) const { std::fill_n(data, queries * stride(), 0.0F); }

  // Takes in one query's softmax over other keys.
  void merge(int64_t query, const Partials& part) const {
    if (part.total(query) == 0) return;
    if (total(query) == 0) return static_cast<void>(std::copy_n(part.sums(query), stride(), sums(query)));
    const bool is_raised = part.largest(query) > largest(query);
    const float decay = std::exp(-std::abs(part.largest(query) - largest(query)));
    const Partials lower = is_raised ? *this : part;
    const Partials higher = is_raised ? part : *this;
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) sums(query)[i] = lower.sums(query)[i] * decay + higher.sums(query)[i];
    total(query) = lower.total(query) * decay + higher.total(query);
    largest(query) = higher.largest(query);
  }
};

}  // namespace tilefuse::cpu
