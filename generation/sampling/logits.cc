#include "generation/sampling/logits.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>

namespace tilefuse::generation {

// A piece at a time, so that it can be vectorized.
std::optional<size_t> find_largest(std::span<const float> logits) {
  constexpr size_t kPiece = 128;
  float best = -std::numeric_limits<float>::infinity();
  size_t position = 0;
  for (size_t first = 0; first < logits.size(); first += kPiece) {
    const float* piece = logits.data() + first;
    const size_t count = std::min(kPiece, logits.size() - first);
    int notable = 0;
#pragma omp simd reduction(| : notable)
    for (size_t i = 0; i < count; ++i) notable |= static_cast<int>(!(piece[i] <= best));
    if (notable == 0) continue;
    for (size_t i = 0; i < count; ++i) {
      if (std::isnan(piece[i])) return std::nullopt;
      if (piece[i] <= best) continue;
      best = piece[i];
      position = first + i;
    }
  }
  return std::isfinite(best) ? std::optional(position) : std::nullopt;
}

TokenLogprob logprob_of(std::span<const float> logits, int64_t token, int64_t alternatives) {
  const float largest = logits[find_largest(logits).value()];
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - largest);
  const double shift = largest + std::log(total);

  std::vector<int64_t> best(std::min(alternatives, std::ssize(logits)));
  std::ranges::partial_sort_copy(
      std::views::iota(int64_t{0}, std::ssize(logits)), best,
      [&](int64_t a, int64_t b) { return logits[a] > logits[b] || (logits[a] == logits[b] && a < b); });
  TokenLogprob result{
      token, token < std::ssize(logits) ? logits[token] - shift : -std::numeric_limits<double>::infinity()};
  for (const int64_t other : best) result.top.emplace_back(other, logits[other] - shift);
  return result;
}

}  // namespace tilefuse::generation
