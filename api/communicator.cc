#include "tilefuse/communicator.h"

#include "api/running.h"
#include "runtime/transports.h"
#include "support/error.h"
#include "support/launcher.h"

namespace tilefuse {
namespace {

using runtime::Handshake;

runtime::Communicator::Seconds timeout_of(const CommunicatorOptions& options) {
  if (!(options.timeout_seconds > 0))
    fail(ErrorKind::kInvalidArgument, "the timeout is {} s, but must be positive", options.timeout_seconds);
  return runtime::Communicator::Seconds(options.timeout_seconds);
}

}  // namespace

std::vector<Communicator> Communicator::for_threads(int ranks, const CommunicatorOptions& options) {
  api::check_ranks(ranks);
  std::vector<Communicator> all;
  for (std::unique_ptr<runtime::Transport>& end : runtime::connect_threads(ranks))
    all.push_back(Communicator(std::make_shared<Impl>(std::move(end), timeout_of(options))));
  return all;
}

Communicator Communicator::for_mpi(const CommunicatorOptions& options) {
  const runtime::Communicator::Seconds timeout = timeout_of(options);
  return Communicator(std::make_shared<Impl>(runtime::connect_mpi(timeout.count()), timeout));
}

bool Communicator::is_under_launcher() { return is_under_pmix_launcher(); }

int Communicator::rank() const { return impl_->world().rank; }
int Communicator::size() const { return impl_->world().size; }

void Communicator::barrier(std::string_view name) const {
  impl_->exchange(Handshake::of(Handshake::kAnyPlan, "at {}", name), std::vector<runtime::Transfer>(size()));
}

std::vector<std::string> Communicator::all_gather(std::string_view bytes) const {
  return impl_->all_gather(Handshake::of(Handshake::kAnyPlan, "gathering bytes"), bytes);
}

Error Communicator::abort(std::string_view cause) const { return impl_->abort(cause); }

}  // namespace tilefuse
