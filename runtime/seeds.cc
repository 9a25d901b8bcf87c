#include "runtime/seeds.h"

#include <unistd.h>

#include <cerrno>
#include <limits>
#include <mutex>
#include <system_error>
#include <utility>

#include "support/error.h"

namespace tilefuse::runtime {

uint64_t fresh_seed() {
  uint64_t bits = 0;
  if (getentropy(&bits, sizeof bits) != 0)
    fail(ErrorKind::kIo, "cannot get a random seed: {}", std::generic_category().message(errno));
  return bits >> (64 - std::numeric_limits<double>::digits);
}

ir::RandomState RandomSeries::advance(uint64_t runs) {
  const std::scoped_lock lock(mutex_);
  if (seeded_generation_ != fork_generation()) {
    state_.seed = given_seed_ ? *given_seed_ : fresh_seed();
    seeded_generation_ = fork_generation();
  }
  return {state_.seed, std::exchange(state_.counter, state_.counter + runs)};
}

RandomSource::RandomSource(std::shared_ptr<RandomSeries> series, Communicator* ranks)
    : series_(std::move(series)), ranks_(ranks), transfers_(ranks ? ranks->world().size : 1) {}

ir::RandomState RandomSource::advance(uint64_t runs) {
  if (transfers_.size() == 1) return series_->advance(runs);
  ir::RandomState state;
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span(&state, 1));
  if (ranks_->world().rank == 0) {
    state = series_->advance(runs);
    for (Transfer& transfer : transfers_) transfer.out = bytes;
  } else {
    transfers_.front().in = bytes;
  }
  const std::optional<uint64_t> seed = series_->given_seed();
  ranks_->exchange(seed ? Handshake::of(Handshake::kAnyPlan, "starting a run with the seed {}", *seed)
                        : Handshake::of(Handshake::kAnyPlan, "starting a run without a seed"),
                   transfers_);
  return state;
}

}  // namespace tilefuse::runtime
