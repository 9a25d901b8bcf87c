#include "generation/sampling/steering.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace tilefuse::generation {
namespace {

constexpr int64_t kWordBits = 32;
constexpr float kBanned = -std::numeric_limits<float>::infinity();

void ban_all_but(std::span<const uint32_t> mask, std::span<float> logits) {
  for (int64_t token = 0; token < std::ssize(logits); ++token) {
    const int64_t word = token / kWordBits;
    if (word >= std::ssize(mask) || (mask[word] >> token % kWordBits & 1) == 0) logits[token] = kBanned;
  }
}

// A large bias must not make a logit infinite, which would count as the model's fault.
float saturated(double logit) {
  constexpr double kLargest = std::numeric_limits<float>::max();
  return static_cast<float>(std::clamp(logit, -kLargest, kLargest));
}

}  // namespace

Steering::Steering(std::shared_ptr<const Request> request) : request_(std::move(request)) {
  if (request_->repetition_penalty != 1) {
    for (const int64_t token : request_->prompt) counts_[token];
  }
  for (const int64_t token : request_->allowed_tokens.value_or(std::vector<int64_t>())) {
    allowed_.resize(std::max<size_t>(allowed_.size(), token / kWordBits + 1));
    allowed_[token / kWordBits] |= 1U << token % kWordBits;
  }
}

bool Steering::has_penalties() const {
  return request_->repetition_penalty != 1 || request_->presence_penalty != 0 ||
         request_->frequency_penalty != 0;
}

bool Steering::is_active() const {
  return has_penalties() || !request_->logit_bias.empty() || request_->allowed_tokens || request_->is_guided;
}

void Steering::note_picked(int64_t token) {
  if (has_penalties()) ++counts_[token];
}

std::span<const float> Steering::apply(std::span<const float> logits, std::vector<float>& scratch) const {
  const Request& request = *request_;
  if (!is_active()) return logits;
  scratch.assign(logits.begin(), logits.end());
  const auto is_live = [&](int64_t token) {
    return token < std::ssize(scratch) && scratch[token] != kBanned;
  };
  for (const auto& [token, count] : counts_) {
    if (!is_live(token)) continue;
    const double logit = scratch[token];
    const double scaled =
        saturated(logit > 0 ? logit / request.repetition_penalty : logit * request.repetition_penalty);
    scratch[token] = saturated(count == 0 ? scaled
                                          : scaled - request.presence_penalty -
                                                request.frequency_penalty * static_cast<double>(count));
  }
  for (const auto& [token, bias] : request.logit_bias) {
    if (is_live(token)) scratch[token] = std::isinf(bias) ? kBanned : saturated(scratch[token] + bias);
  }
  if (request.allowed_tokens) ban_all_but(allowed_, scratch);
  if (request.is_guided) ban_all_but(mask_, scratch);
  return scratch;
}

}  // namespace tilefuse::generation
