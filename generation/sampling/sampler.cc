#include "generation/sampling/sampler.h"

#include <algorithm>
#include <cmath>

#include "generation/sampling/logits.h"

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

}  // namespace

// NOLINTNEXTLINE(bugprone-random-generator-seed): set_seed comes before the first draw.
Sampler::Sampler(const Request& request)
    : temperature_(request.temperature), top_k_(request.top_k), top_p_(request.top_p), min_p_(request.min_p) {
  if (request.seed && needs_seed()) set_seed(*request.seed);
}

void Sampler::set_seed(uint64_t seed) {
  seed_ = seed;
  random_.seed(seed);
}

// One more than top_k tells `draw` whether that leaves any out, which decides the order of its candidates.
int64_t Sampler::likeliest() const {
  if (temperature_ == 0) return 1;
  return top_k_ > 0 && top_k_ < INT64_MAX ? top_k_ + 1 : 0;
}

std::optional<int64_t> Sampler::pick(std::span<const float> logits) {
  const std::optional<size_t> best = find_largest(logits);
  if (!best) return std::nullopt;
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
  if (min_p_ > 0) {
    // The likeliest has a weight of 1.
    const auto dropped = std::ranges::remove_if(
        candidates, [&](const Candidate& candidate) { return candidate.weight < min_p_; });
    candidates = candidates.first(candidates.size() - dropped.size());
  }

  // The standard's distributions differ between libraries, and a seed should not.
  double left = std::ldexp(static_cast<double>(random_() >> 11), -53) * total_weight(candidates);
  for (const Candidate& candidate : candidates) {
    left -= candidate.weight;
    if (left < 0) return candidate.token;
  }
  return candidates.back().token;
}

}  // namespace tilefuse::generation
