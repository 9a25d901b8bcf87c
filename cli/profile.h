// The time of each step, and how near it comes to what the machine can do.
#pragma once

#include <span>
#include <vector>

#include "cli/json.h"
#include "tilefuse/limits.h"
#include "tilefuse/plan.h"
#include "tilefuse/tensor.h"

namespace tilefuse::cli {

class Profile {
 public:
  // For a plan whose steps took so long on these inputs.
  Profile(const Plan& plan, std::span<const Tensor> inputs, std::vector<double> seconds, int threads);

  void print() const;
  void add_to(Json& json) const;

 private:
  struct Bound {
    double share;
    std::string_view kind;
  };

  void find_bounds();

  PlanReport report_;
  std::vector<double> seconds_;
  MachineLimits limits_;
  std::vector<std::optional<Bound>> bounds_;
};

}  // namespace tilefuse::cli
