// What the public types that run plans hold.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "api/bridge.h"
#include "api/host_copies.h"
#include "runtime/local_ranks.h"
#include "runtime/seeds.h"
#include "support/forks.h"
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

// A plan on the ranks that one caller runs. Threads take turns.
class Runner {
 public:
  // With a `held_draw`, runs repeat the random numbers in it, and take the next of the series only if it is
  // empty.
  Runner(Launch launch, std::shared_ptr<runtime::RandomSeries> series,
         std::optional<ir::RandomState>* held_draw = nullptr);
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  ~Runner();

  // The same plan on the same ranks, which takes its draws from the same series, with memory of its own.
  std::unique_ptr<Runner> sibling() const { return std::make_unique<Runner>(launch_, draws_.series()); }

  int first_rank() const { return launch_.queue.communicator ? launch_.queue.communicator->world().rank : 0; }
  // As in the report of its first rank.
  size_t step_count() const;

  std::vector<Tensor> run(std::span<const Tensor> inputs);
  void run(std::span<const Tensor> inputs, const ir::Allocate& allocate);
  void run(std::span<const Tensor> inputs, const OutputAllocator& allocate);
  void run(std::span<const Tensor> inputs, std::span<const Tensor> outputs);
  // Gives a trace for each rank here.
  std::vector<runtime::Trace> run_traced(std::span<const Tensor> inputs, std::span<const Tensor> outputs);
  std::vector<Tensor> allocate_outputs(std::span<const Tensor> inputs);

  // The symbols that the last run has bound, by name.
  Dims sizes();

  // Binds for good, and keeps the tensors alive. Only `replay` may follow.
  void capture(std::span<const Tensor> inputs, std::span<const Tensor> outputs);
  void replay();
  // Aborts the ranks that other callers run, so that they do not wait for a run that has been skipped.
  void abort(std::string_view cause);

 private:
  // All that a run changes.
  struct State {
    explicit State(const Launch& launch);
    // Sets `inputs`, with the defaults for those that callers do not see.
    std::span<const ir::TensorView> take_inputs(std::span<const Tensor> tensors);
    void bind(std::span<const Tensor> input_tensors, std::span<const Tensor> output_tensors);
    // As those of the ranks, with the copies that they need.
    void execute(std::span<runtime::Trace> traces = {});
    void run(const ir::Allocate& allocate);

    const ir::Signature& signature;
    runtime::LocalRanks ranks;
    HostCopies copies;
    // Reused, so that a warm run does not allocate.
    std::vector<ir::TensorView> inputs;
    std::vector<ir::TensorView> outputs;
  };
  struct Captured {
    std::vector<Tensor> inputs;
    std::vector<Tensor> outputs;
  };

  // Locks the state, and builds it again if a fork has interrupted another thread's run.
  std::unique_lock<ForkSafeMutex> take_turn();
  void advance_draws();

  Launch launch_;
  runtime::RandomSource draws_;
  std::optional<ir::RandomState>* held_draw_;
  bool has_random_steps_;
  std::optional<Captured> captured_;
  ForkSafeMutex mutex_;
  std::unique_ptr<State> state_;
};

}  // namespace api

struct Session::Impl : api::Runner {
  using Runner::Runner;
};

struct Capture::Impl {
  std::unique_ptr<api::Runner> runner;
};

}  // namespace tilefuse
