#include "generation/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "support/error.h"

namespace tilefuse::generation {
namespace {

struct Candidate {
  float weight;  // At first the logit.
  int64_t token;
};

bool is_likelier(const Candidate& a, const Candidate& b) {
  return a.weight > b.weight || (a.weight == b.weight && a.token < b.token);
}

double total_weight(std::span<const Candidate> candidates) {
  double total = 0;
  for (const Candidate& candidate : candidates) total += candidate.weight;
  return total;
}

// The likeliest candidates that hold `mass`. They are usually few, so the rest are never sorted.
std::span<Candidate> nucleus(std::span<Candidate> candidates, double mass) {
  const auto is_less_likely = [](const Candidate& a, const Candidate& b) { return is_likelier(b, a); };
  std::ranges::make_heap(candidates, is_less_likely);
  size_t rest = candidates.size();
  for (double held = 0; rest > 0 && held < mass; --rest) {
    held += candidates.front().weight;
    std::ranges::pop_heap(candidates.first(rest), is_less_likely);
  }
  return candidates.subspan(rest);
}

// The position of the first largest logit, unless one is NaN. A piece at a time, so that it can be
// vectorized.
std::optional<size_t> find_largest(std::span<const float> logits) {
  constexpr size_t kPiece = 1024;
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
  return position;
}

}  // namespace

// NOLINTNEXTLINE(bugprone-random-generator-seed): set_seed comes before the first draw.
Sampler::Sampler(const Request& request)
    : temperature_(request.temperature), top_k_(request.top_k), top_p_(request.top_p) {
  if (!std::isfinite(temperature_) || temperature_ < 0)
    fail(ErrorKind::kInvalidArgument, "the temperature is {}, but must be finite and at least 0",
         temperature_);
  if (top_k_ < 0) fail(ErrorKind::kInvalidArgument, "top_k is {}, but must be at least 0", top_k_);
  if (std::isnan(top_p_) || top_p_ <= 0 || top_p_ > 1)
    fail(ErrorKind::kInvalidArgument, "top_p is {}, but must be above 0 and at most 1", top_p_);
  if (request.seed && needs_seed()) set_seed(*request.seed);
}

void Sampler::set_seed(uint64_t seed) {
  seed_ = seed;
  random_.seed(seed);
}

std::optional<int64_t> Sampler::pick(std::span<const float> logits) {
  const std::optional<size_t> best = find_largest(logits);
  if (!best || !std::isfinite(logits[*best])) return std::nullopt;
  return temperature_ == 0 ? static_cast<int64_t>(*best) : draw(logits, logits[*best]);
}

int64_t Sampler::draw(std::span<const float> logits, float largest) {
  // A million tokens of less weight would together be drawn once in ten million times.
  constexpr double kLeastLogWeight = -30;
  std::vector<Candidate> all;
  for (int64_t token = 0; token < std::ssize(logits); ++token) {
    if (double{logits[token]} - largest >= kLeastLogWeight * temperature_)
      all.push_back({logits[token], token});
  }
  std::span<Candidate> candidates = all;
  if (top_k_ > 0 && top_k_ < std::ssize(all)) {
    std::ranges::partial_sort(all, all.begin() + top_k_, is_likelier);
    candidates = candidates.first(top_k_);
  }
  for (Candidate& candidate : candidates)
    candidate.weight = std::exp(static_cast<float>((double{candidate.weight} - largest) / temperature_));
  if (top_p_ < 1) candidates = nucleus(candidates, top_p_ * total_weight(candidates));

  // The standard's distributions differ between libraries, and a seed should not.
  double left = std::ldexp(static_cast<double>(random_() >> 11), -53) * total_weight(candidates);
  for (const Candidate& candidate : candidates) {
    left -= candidate.weight;
    if (left < 0) return candidate.token;
  }
  return candidates.back().token;
}

}  // namespace tilefuse::generation
