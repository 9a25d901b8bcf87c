#include "runtime/communicator.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <thread>
#include <utility>

#include "support/text.h"

namespace tilefuse::runtime {
namespace {

using namespace std::chrono_literals;

// Past the timeout, how long the others have to show that they are only waiting too.
constexpr Communicator::Seconds kPingTimeout = 250ms;

std::string_view topic_of(const Handshake& handshake) {
  return {handshake.topic.begin(), std::ranges::find(handshake.topic, '\0')};
}

// Ranks in step answer within microseconds, or tens of them over a network. Those that share a core need it
// yielded, but a yield delays the next poll. After a long wait, a nap adds little.
void pause(Communicator::Seconds waited, const World& world, bool is_background) {
  const bool has_own_cores = world.core_sharers == 1 && !is_background;
  if (waited < (has_own_cores ? 200us : 10us)) return;
  is_background || waited > 5ms ? std::this_thread::sleep_for(100us) : std::this_thread::yield();
}

}  // namespace

Communicator::Communicator(std::unique_ptr<Transport> transport, Seconds timeout)
    : world_(transport->world()),
      timeout_(timeout),
      transport_(std::move(transport)),
      openings_(world_.size) {
  for (int peer = 0; peer < world_.size; ++peer) {
    openings_[peer].out.resize(transport_->short_length(peer));
    openings_[peer].in.resize(transport_->short_length(peer));
  }
}

void Communicator::exchange(const Handshake& handshake, std::span<const Transfer> transfers,
                            std::string_view place, const std::function<void()>& idle) {
  std::unique_lock lock(mutex_);
  if (failure_) throw end("", *failure_);
  if (std::exchange(is_exchanging_, true))
    throw end("", fmt::format("rank {} used its communicator on two threads at once", world_.rank));
  start(handshake, transfers);
  const auto begin = std::chrono::steady_clock::now();
  std::optional<Seconds> ping_deadline;
  while (!advance(transfers, place)) {
    const Seconds waited = std::chrono::steady_clock::now() - begin;
    if (ping_deadline && waited > ping_deadline) throw end(place, describe_stall());
    if (!ping_deadline && waited > timeout_) {
      transport_->ping_all();
      ping_deadline = waited + kPingTimeout;
    }
    lock.unlock();
    if (idle) idle();
    pause(waited, world_, is_background_);
    lock.lock();
  }
  is_exchanging_ = false;
}

void Communicator::start(const Handshake& handshake, std::span<const Transfer> transfers) {
  handshake_ = handshake;
  // Each rank starts with its right-hand neighbour, so that they do not all call on rank 0 first.
  for (int distance = 1; distance < world_.size; ++distance) {
    const int peer = (world_.rank + distance) % world_.size;
    Opening& opening = openings_[peer];
    opening.has_agreed = false;
    transport_->receive(peer, opening.in);

    const std::span<const std::byte> data = transfers[peer].out;
    const size_t enclosed = std::min(data.size(), opening.room());
    std::memcpy(opening.out.data(), &handshake, sizeof handshake);
    std::copy_n(data.data(), enclosed, opening.out.data() + sizeof handshake);
    transport_->send(peer, std::span(opening.out).first(sizeof handshake + enclosed));
    if (enclosed < data.size()) transport_->send(peer, data.subspan(enclosed));
  }
}

bool Communicator::advance(std::span<const Transfer> transfers, std::string_view place) {
  if (const std::optional<std::string> reason = failure_ ? failure_ : transport_->poll())
    throw end("", *reason);
  bool is_done = true;
  for (int peer = 0; peer < world_.size; ++peer) {
    if (peer == world_.rank) continue;
    if (!openings_[peer].has_agreed && !transport_->is_receiving(peer))
      accept(peer, transfers[peer].in, place);
    is_done &= !is_waiting_for(peer);
  }
  return is_done;
}

void Communicator::accept(int peer, std::span<std::byte> data, std::string_view place) {
  Opening& opening = openings_[peer];
  Handshake theirs;
  std::memcpy(&theirs, opening.in.data(), sizeof theirs);
  if (theirs != handshake_) throw end(place, describe_disagreement(peer, theirs));
  opening.has_agreed = true;
  const size_t enclosed = std::min(data.size(), opening.room());
  if (enclosed < data.size()) transport_->receive(peer, data.subspan(enclosed));
  std::copy_n(opening.in.data() + sizeof theirs, enclosed, data.data());
}

bool Communicator::is_waiting_for(int peer) const {
  return transport_->is_receiving(peer) || transport_->is_sending(peer);
}

std::string Communicator::describe_disagreement(int peer, const Handshake& theirs) const {
  const auto [low, high] = std::minmax(world_.rank, peer);
  const Handshake& first = peer == low ? theirs : handshake_;
  const Handshake& second = peer == low ? handshake_ : theirs;
  if (first.plan != second.plan && first.plan != Handshake::kAnyPlan && second.plan != Handshake::kAnyPlan)
    return fmt::format("the ranks disagree: rank {} runs another plan than rank {}", high, low);
  if (topic_of(first) == topic_of(second))
    return fmt::format("rank {} and rank {} disagree on whether they share one plan", low, high);
  return fmt::format("the ranks disagree: rank {} is {}, but rank {} is {}", low, printable(topic_of(first)),
                     high, printable(topic_of(second)));
}

// A rank that is late may itself be waiting for the one that is stuck, which need not be late here.
std::string Communicator::describe_stall() const {
  std::vector<int> silent;
  for (int peer = 0; peer < world_.size; ++peer) {
    if (peer != world_.rank && !transport_->has_answered(peer)) silent.push_back(peer);
  }
  const auto is_late = [&](int peer) { return is_waiting_for(peer); };
  if (std::ranges::any_of(silent, is_late)) std::erase_if(silent, std::not_fn(is_late));
  const std::string cause = silent.empty() ? "the transfer is too slow"
                                           : fmt::format("rank {} stalled", fmt::join(silent, " and rank "));
  return fmt::format("{}: rank {} is {}, and has waited past the timeout of {} s", cause, world_.rank,
                     topic_of(handshake_), timeout_.count());
}

Error Communicator::end(std::string_view place, std::string_view reason) {
  if (!failure_) {
    failure_ = fmt::format("{}{}{}", place, place.empty() ? "" : ": ", reason);
    transport_->leave(*failure_);
  }
  return {ErrorKind::kRankFailure, *failure_};
}

void Communicator::check(Seconds waited, std::string_view place) {
  const std::scoped_lock lock(mutex_);
  if (const std::optional<std::string> reason = failure_ ? failure_ : transport_->poll())
    throw end("", *reason);
  if (waited > timeout_)
    throw end(place,
              fmt::format("rank {} has waited past the timeout of {} s", world_.rank, timeout_.count()));
}

Error Communicator::abort(std::string_view cause) {
  const std::scoped_lock lock(mutex_);
  return end(fmt::format("rank {} failed", world_.rank), cause);
}

std::vector<std::string> Communicator::all_gather(const Handshake& handshake, std::string_view bytes,
                                                  std::string_view place) {
  const std::array<uint64_t, 1> own_length{bytes.size()};
  std::vector<uint64_t> lengths(world_.size, bytes.size());
  std::vector<Transfer> transfers;
  for (uint64_t& length : lengths)
    transfers.push_back(
        {std::as_bytes(std::span(own_length)), std::as_writable_bytes(std::span(&length, 1))});
  exchange(handshake, transfers, place);

  std::vector<std::string> all(world_.size);
  for (int peer = 0; peer < world_.size; ++peer) {
    all[peer].resize(lengths[peer]);
    transfers[peer] = {std::as_bytes(std::span(bytes)), std::as_writable_bytes(std::span(all[peer]))};
  }
  exchange(handshake, transfers, place);
  all[world_.rank] = bytes;
  return all;
}

void Communicator::reconnect(std::unique_ptr<Transport> transport) {
  const std::scoped_lock lock(mutex_);
  transport_ = std::move(transport);
  failure_.reset();
  is_exchanging_ = false;
}

}  // namespace tilefuse::runtime
