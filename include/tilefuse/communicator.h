#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "tilefuse/error.h"

namespace tilefuse {

namespace api {
struct Launch;
}

struct CommunicatorOptions {
  /// How long a rank waits for the others, in any one exchange, before it ends them all. Starting and
  /// ending MPI have this long too, but at least 10 s.
  double timeout_seconds = 300;
};

/// One rank's connection to the others. Copies are the same connection.
///
/// All ranks must make the same runs and calls in the same order, each from one thread at a time. If they
/// do not, or one fails or stalls, they all get an Error of kind kRankFailure that names the rank and the
/// cause. The communicator then stays broken, and under MPI the process may make no MPI call but MPI_Abort.
class Communicator {
 public:
  /// One for each of `ranks` threads of this process, from 1 to 256.
  static std::vector<Communicator> for_threads(int ranks, const CommunicatorOptions& options = {});
  /// Connects this process to the others of its MPI job, each of which must make this call. It starts MPI,
  /// unless the program has, with at least MPI_THREAD_SERIALIZED. It fails if a launcher has started other
  /// processes, and MPI cannot join them.
  static Communicator for_mpi(const CommunicatorOptions& options = {});
  /// Whether mpirun, or another launcher that speaks PMIx, has started this process.
  static bool is_under_launcher();

  int rank() const;
  int size() const;

  /// Returns once every rank has come here. The name is for messages, and must be the same on all.
  void barrier(std::string_view name = "a barrier") const;
  /// Every rank's bytes, in rank order.
  std::vector<std::string> all_gather(std::string_view bytes) const;
  /// Tells the others that this rank has failed; sessions do so by themselves. Any thread may call it.
  /// It does not throw, but gives the error that this rank passes on, which is an earlier one if there was
  /// one.
  Error abort(std::string_view cause) const;

 private:
  friend class Reference;
  friend struct api::Launch;
  struct Impl;
  explicit Communicator(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<Impl> impl_;
};

}  // namespace tilefuse
