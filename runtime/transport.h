// What moves bytes between ranks. The MPI module implements this too, so it needs nothing to be linked.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>

namespace tilefuse::runtime {

// A rank's place among the others.
struct World {
  int rank = 0;
  int size = 1;
  int core_sharers = 1;  // The ranks, this one among them, that may run on its cores.
  bool spans_hosts = false;
};

// Calls come from one thread at a time, and none but `leave` blocks. Messages between two ranks keep their
// order. One is received into its own length or, if it is a short one, into `short_length`.
class Transport {
 public:
  // To each peer. There is at most one receive from each.
  static constexpr size_t kMaxPendingSends = 2;

  virtual ~Transport() = default;

  virtual World world() const = 0;
  // The length, at least 1024, up to which a message is short: its latency costs more than its bytes.
  virtual size_t short_length(int peer) const = 0;

  // These start a transfer. The bytes belong to it until it has finished, or this rank has left.
  virtual void send(int peer, std::span<const std::byte> bytes) = 0;
  virtual void receive(int peer, std::span<std::byte> bytes) = 0;
  // Transfers advance only in here. Gives the reason for which another rank has left, if one has.
  virtual std::optional<std::string> poll() = 0;
  virtual bool is_sending(int peer) const = 0;
  virtual bool is_receiving(int peer) const = 0;

  // Pings the other ranks, to find those that have stalled. A rank answers as soon as it polls.
  virtual void ping_all() = 0;
  virtual bool has_answered(int peer) const = 0;

  // Drops all transfers, and tells the others why. It is the last call.
  virtual void leave(const std::string& reason) = 0;
};

// What a module exports under this name. It gives a new transport, or else null and the reason.
using OpenTransport = Transport* (*)(double timeout_seconds, std::string& error);
inline constexpr const char* kOpenTransportSymbol = "tilefuse_open_transport_2";

}  // namespace tilefuse::runtime
