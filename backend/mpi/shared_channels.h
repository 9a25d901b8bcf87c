// Short messages between the ranks of one host. MPI would spend longer on matching one than on moving it.
#pragma once

#include <mpi.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "runtime/transport.h"

namespace tilefuse::mpi {

// Memory that all the ranks of a host have mapped, with two slots for each way between any two of them.
struct SharedChannels {
  // All the ranks of `host` call this. It gives nothing to all if any cannot map that memory, as in
  // containers that share only a name.
  static std::optional<SharedChannels> open(MPI_Comm host);

  std::shared_ptr<std::byte> memory;
  int ranks;
  int own;
  size_t longest_message;
};

// This rank's end of the channels to and from one other rank of its host. Its calls are those of a Transport.
class SharedChannel {
 public:
  SharedChannel(const SharedChannels& all, int peer);

  size_t longest_message() const { return longest_message_; }

  // The message must not be empty.
  void send(std::span<const std::byte> bytes);
  void receive(std::span<std::byte> bytes) { target_ = bytes; }
  // Gives whether a transfer has finished.
  bool poll();
  bool is_sending() const { return sent_ < queued_; }
  bool is_receiving() const { return !target_.empty(); }

 private:
  struct Slot;

  Slot& slot_at(std::byte* channel, uint64_t message) const;
  bool flush();

  std::shared_ptr<std::byte> memory_;
  size_t longest_message_;
  std::byte* out_;
  std::byte* in_;
  std::array<std::span<const std::byte>, runtime::Transport::kMaxPendingSends> queue_;
  uint64_t queued_ = 0;
  uint64_t sent_ = 0;
  uint64_t received_ = 0;
  std::span<std::byte> target_;
};

}  // namespace tilefuse::mpi
