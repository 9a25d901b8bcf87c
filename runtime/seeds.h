// Where the random numbers of runs and of sampling start from.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "ir/ops/random.h"
#include "runtime/communicator.h"
#include "support/forks.h"

namespace tilefuse::runtime {

// From the system's entropy. It is below 2^53, so that readers of JSON that hold numbers as doubles keep it.
uint64_t fresh_seed();

// Gives each run its RandomState. Any threads may share one. Without a seed it takes a fresh one, and another
// in each forked child.
class RandomSeries {
 public:
  explicit RandomSeries(std::optional<uint64_t> seed) : given_seed_(seed) {}

  std::optional<uint64_t> given_seed() const { return given_seed_; }
  // Gives the next run's state, and moves on by `runs`.
  ir::RandomState advance(uint64_t runs);

 private:
  std::optional<uint64_t> given_seed_;
  ForkSafeMutex mutex_;
  ir::RandomState state_;
  uint32_t seeded_generation_ = 0;
};

// One rank's access to a series. With other ranks, all must make the same calls, and all get the states of
// the first rank's series. A call allocates nothing, and throws kRankFailure if they have different seeds.
class RandomSource {
 public:
  // `ranks` may be null.
  RandomSource(std::shared_ptr<RandomSeries> series, Communicator* ranks);

  const std::shared_ptr<RandomSeries>& series() const { return series_; }
  ir::RandomState next() { return advance(1); }
  // What `next` will give, for a run that is not to count.
  ir::RandomState peek() { return advance(0); }

 private:
  ir::RandomState advance(uint64_t runs);

  std::shared_ptr<RandomSeries> series_;
  Communicator* ranks_;
  std::vector<Transfer> transfers_;  // For each rank.
};

}  // namespace tilefuse::runtime
