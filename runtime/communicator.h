#pragma once

#include <fmt/format.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/transport.h"
#include "support/forks.h"
#include "tilefuse/error.h"

namespace tilefuse::runtime {

// What a rank means to do in an exchange. It travels ahead of the data, which is taken only if all agree.
struct Handshake {
  static constexpr uint64_t kAnyPlan = 0;

  uint64_t plan = kAnyPlan;       // Its checksum.
  std::array<char, 120> topic{};  // Completes "rank 0 is ...", and determines the lengths of the data.

  template <class... Arguments>
  static Handshake of(uint64_t plan, fmt::format_string<Arguments...> format, Arguments&&... arguments) {
    Handshake handshake{plan};
    fmt::format_to_n(handshake.topic.data(), handshake.topic.size(), format,
                     std::forward<Arguments>(arguments)...);
    return handshake;
  }

  friend bool operator==(const Handshake&, const Handshake&) = default;
};

// What passes between this rank and one other in an exchange.
struct Transfer {
  std::span<const std::byte> out;
  std::span<std::byte> in;
};

// One rank's end of a world. Over any transport, it sees to it that ranks agree, that no wait outlasts the
// timeout, and that the first failure reaches them all. From then on every exchange throws kRankFailure.
class Communicator {
 public:
  using Seconds = std::chrono::duration<double>;

  Communicator(std::unique_ptr<Transport> transport, Seconds timeout);

  const World& world() const { return world_; }
  Seconds timeout() const { return timeout_; }

  // There is a transfer for each rank, and this rank's own is ignored. `place` is for messages. One thread
  // at a time may exchange, and it allocates nothing. Between its polls it calls `idle`, which must be brief.
  void exchange(const Handshake& handshake, std::span<const Transfer> transfers, std::string_view place = "",
                const std::function<void()>& idle = {});
  // Every rank's bytes, which may differ in length.
  std::vector<std::string> all_gather(const Handshake& handshake, std::string_view bytes,
                                      std::string_view place = "");

  // For a rank that waits for the others outside an exchange, as on a GPU, and has done so for `waited`.
  // Throws as an exchange would, if a rank has failed or the timeout has passed.
  void check(Seconds waited, std::string_view place);

  // Any thread may call these two.
  // While another thread computes, an exchange sleeps between its polls, and leaves it the core.
  void set_background(bool is_background) { is_background_ = is_background; }
  // Makes all ranks fail with `cause`, unless they have failed already. Gives the error that they all get.
  Error abort(std::string_view cause);

  // Starts afresh after a failure. No rank may be in an exchange.
  void reconnect(std::unique_ptr<Transport> transport);

 private:
  // An exchange opens with one short message each way: the handshake, and as much of the data as fits.
  struct Opening {
    std::vector<std::byte> out;
    std::vector<std::byte> in;
    bool has_agreed = false;

    size_t room() const { return out.size() - sizeof(Handshake); }
  };

  // Each of these needs the mutex.
  void start(const Handshake& handshake, std::span<const Transfer> transfers);
  bool advance(std::span<const Transfer> transfers, std::string_view place);
  void accept(int peer, std::span<std::byte> data, std::string_view place);
  bool is_waiting_for(int peer) const;
  std::string describe_disagreement(int peer, const Handshake& theirs) const;
  std::string describe_stall() const;
  Error end(std::string_view place, std::string_view reason);

  World world_;
  Seconds timeout_;
  std::atomic<bool> is_background_ = false;

  ForkSafeMutex mutex_;
  std::unique_ptr<Transport> transport_;
  std::optional<std::string> failure_;
  bool is_exchanging_ = false;
  Handshake handshake_;
  std::vector<Opening> openings_;  // For each rank.
};

// Runs `body`. If it throws, aborts any other ranks, which would otherwise wait for this one.
decltype(auto) aborting_on_failure(Communicator* communicator, const auto& body) {
  try {
    return body();
  } catch (const std::exception& error) {
    if (communicator && communicator->world().size > 1) communicator->abort(error.what());
    throw;
  }
}

}  // namespace tilefuse::runtime
