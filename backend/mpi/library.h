// The state of MPI in this process, from its start to its end.
#pragma once

#include <chrono>
#include <functional>
#include <mutex>
#include <optional>
#include <string>

namespace tilefuse::mpi {

using Seconds = std::chrono::duration<double>;

struct Library {
  // Lets MPI run at MPI_THREAD_SERIALIZED, which is faster. It guards `failure` and the calls into MPI.
  std::mutex mutex;
  // Why a rank has left. MPI cannot call off a transfer that is under way, and would go on with it into
  // memory that has been freed. So from then on it is not called again, on any transport.
  std::optional<std::string> failure;
};

Library& library();
bool is_usable();

// Initializes MPI, unless the program has, in which case the program also finalizes it. Gives an error
// message, or an empty string.
std::string start_up(Seconds timeout);

// Makes calls that wait for the other ranks, and for which MPI has no timeout. They run on another thread.
// If they do not return in time, this leaves them there, sets `failure` and gives false; so `calls` must own
// all that it uses. `goal` completes "not all had ...".
bool call_blocking(Seconds timeout, const std::string& goal, std::function<void()> calls);

}  // namespace tilefuse::mpi
