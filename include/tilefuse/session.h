#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tilefuse/communicator.h"
#include "tilefuse/plan.h"
#include "tilefuse/tensor.h"

namespace tilefuse {

struct SessionOptions {
  /// For each rank; 0 shares out the cores. Results have the same bits for any number.
  int threads = 0;
  /// Makes the session one rank of several. Without it, the session runs all the ranks that the plan was
  /// compiled for, as threads. The ranks of a tensor-parallel plan must all be given the same inputs.
  std::optional<Communicator> communicator = std::nullopt;
  /// Lets the ranks run different plans, as for a model that comes as one file for each rank. Only their
  /// collectives must then agree. It has no effect on a tensor-parallel plan.
  bool allow_different_plans = false;
  /// Random operators draw anew in each run, each replay and each turn of a loop. With a seed, that series of
  /// draws repeats in a new session, for any number of threads and on every rank. Without one, each session
  /// and each forked child takes a fresh seed, which ranks that run the same plan agree on. A node with a
  /// `seed` attribute follows that instead. A Generator samples from Request::seed, not from this.
  std::optional<uint64_t> seed = std::nullopt;
};

/// A time that one queue or thread spent on one step.
struct TraceSpan {
  int rank = 0;
  std::string track;  ///< "compute queue", "communication queue", "thread 0"… There may be more later.
  size_t step = 0;    ///< In the report of that rank.
  std::optional<int64_t> chunk;  ///< Of a collective, unless this is the whole step.
  std::chrono::steady_clock::time_point begin;
  std::chrono::steady_clock::time_point end;
};

/// A run that is bound to its tensors for good, and has all its memory. Copies are the same capture.
class Capture {
 public:
  /// Runs on what the inputs hold now. With a plan of tuned steps, it evaluates no size and allocates
  /// nothing.
  void replay() const;

 private:
  friend class Queue;
  friend class Session;
  struct Impl;
  explicit Capture(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<Impl> impl_;
};

/// Gives memory for an output of this position and shape, as Tensor::borrow takes it.
using OutputAllocator = std::function<void*(size_t output, std::span<const int64_t> shape)>;

/// Runs a plan. Threads that share a session take turns. It stays usable after a run has failed, unless it
/// has a communicator with other ranks. Inputs and outputs are in the order of Plan::inputs() and
/// Plan::outputs().
class Session {
 public:
  explicit Session(const Plan& plan, const SessionOptions& options = {});
  Session(Session&&) noexcept = default;
  Session& operator=(Session&&) noexcept = default;

  /// Runs into new tensors.
  std::vector<Tensor> run(std::span<const Tensor> inputs);

  /// Runs into memory that it asks for, in order, once it knows the outputs' shapes.
  void run_allocating(std::span<const Tensor> inputs, const OutputAllocator& allocate);

  /// Tensors of the right types and shapes for the outputs of a run on these inputs. Where those shapes
  /// depend on what the inputs hold, finding them takes a whole run, which draws the random numbers that the
  /// next run will draw again.
  std::vector<Tensor> allocate_outputs(std::span<const Tensor> inputs);
  /// Runs into the caller's tensors, which may overlap neither the inputs nor each other, except that an
  /// output of an AdvanceStep may be the very input that it replaces. A paged cache is written in place. Once
  /// the session has seen the largest shapes, a plan of tuned steps allocates nothing, unless it has control
  /// flow or sizes that depend on data.
  void run(std::span<const Tensor> inputs, std::span<const Tensor> outputs);
  /// The same, and gives the seconds that each of the report's steps took, on the session's first rank.
  /// A step in a loop has the sum of its turns, and If and Loop have only the time between their bodies.
  std::vector<double> profile(std::span<const Tensor> inputs, std::span<const Tensor> outputs);
  /// The same, and gives what the queues and threads of the session's ranks did.
  std::vector<TraceSpan> trace(std::span<const Tensor> inputs, std::span<const Tensor> outputs);

  /// Prepares such a run, but does not make it. The capture keeps the tensors alive. It shares only the plan,
  /// the communicator and the series of random draws with the session, and may outlive it.
  Capture capture(std::span<const Tensor> inputs, std::span<const Tensor> outputs) const;

 private:
  friend class Queue;
  struct Impl;

  std::shared_ptr<Impl> impl_;
};

}  // namespace tilefuse
