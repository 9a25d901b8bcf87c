// What the public types that run plans hold.
#pragma once

#include <span>
#include <vector>

#include "api/bridge.h"
#include "runtime/team.h"
#include "tilefuse/session.h"

namespace tilefuse {

struct Communicator::Impl : runtime::Communicator {
  using runtime::Communicator::Communicator;
};

namespace api {

// What the public types give the runtime to run a plan.
struct Launch {
  std::shared_ptr<const runtime::Shards> shards;
  runtime::QueueOptions queue;

  static Launch of(const Plan& plan, const SessionOptions& options);
};

// A plan on the ranks that one caller runs.
class Runner {
 public:
  Runner(std::shared_ptr<const runtime::Shards> shards, runtime::QueueOptions options);

  // The same plan on the same ranks, with memory of its own.
  Runner sibling() const { return {shards_, options_}; }

  // As in the report of its first rank.
  size_t step_count() const;
  std::vector<Tensor> run(std::span<const Tensor> inputs);
  void run(std::span<const Tensor> inputs, const ir::Allocate& allocate);
  std::vector<Tensor> allocate_outputs(std::span<const Tensor> inputs);
  // Gives the team, ready to execute.
  runtime::Team& bind(std::span<const Tensor> inputs, std::span<const Tensor> outputs);
  runtime::Team& team() { return team_; }

 private:
  std::shared_ptr<const runtime::Shards> shards_;
  runtime::QueueOptions options_;
  runtime::Team team_;
  // Reused, so that a warm run does not allocate.
  std::vector<ir::TensorView> inputs_;
  std::vector<ir::TensorView> outputs_;
};

}  // namespace api

struct Session::Impl : api::Runner {
  using Runner::Runner;
};

struct Capture::Impl {
  api::Runner runner;
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
};

}  // namespace tilefuse
