#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "tilefuse/generator.h"

namespace tilefuse::generation {

// Applies one sequence's penalties, biases and masks to its logits, in that order.
class Steering {
 public:
  explicit Steering(std::shared_ptr<const Request> request);

  // For the next token alone.
  void allow(std::span<const uint32_t> mask) { mask_.assign(mask.begin(), mask.end()); }
  void note_picked(int64_t token);

  // Whether it ever changes a logit.
  bool is_active() const;
  // Gives the logits themselves if it has nothing to do, and otherwise a changed copy in `scratch`.
  std::span<const float> apply(std::span<const float> logits, std::vector<float>& scratch) const;

 private:
  bool has_penalties() const;

  std::shared_ptr<const Request> request_;
  // For each token so far, how often it was picked. Those of the prompt start at 0.
  std::unordered_map<int64_t, int64_t> counts_;
  std::vector<uint32_t> allowed_;  // The request's own list, as a mask.
  std::vector<uint32_t> mask_;
};

}  // namespace tilefuse::generation
