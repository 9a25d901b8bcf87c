#pragma once

#include <memory>
#include <string>

#include "ort/options.h"
#include "ort/submodel.h"

namespace tilefuse::ort {

// The plans of partitions, by a hash of all that goes into them. The sessions of a process share a plan for
// as long as one has it, and with a `cache_dir` it lasts from one process to the next.
class PlanCache {
 public:
  using SharedPlan = std::shared_ptr<const Plan>;

  PlanCache(const Options& options, const Ort::Logger& logger) : options_(options), logger_(logger) {}

  std::string key_of(const Submodel& model) const;
  // Null if there is none, or it is damaged.
  SharedPlan find(const std::string& key) const;
  SharedPlan add(const std::string& key, const Plan& plan) const;

 private:
  // A folder that cannot be written is no reason to fail.
  void save(const std::string& key, const Plan& plan) const;

  const Options& options_;
  const Ort::Logger& logger_;
};

}  // namespace tilefuse::ort
