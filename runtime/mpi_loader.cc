#include <dlfcn.h>

#include "runtime/modules.h"
#include "runtime/transports.h"
#include "support/error.h"
#include "support/launcher.h"

namespace tilefuse::runtime {
namespace {

OpenTransport load_module() {
  return reinterpret_cast<OpenTransport>(find_in_module("mpi", kOpenTransportSymbol));
}

}  // namespace

bool has_mpi_module() { return load_module() != nullptr; }

std::unique_ptr<Transport> connect_mpi(double timeout_seconds) {
  const OpenTransport open = load_module();
  if (!open) fail(ErrorKind::kUnsupported, "cannot load the MPI module: {}", dlerror());
  std::string error;
  std::unique_ptr<Transport> transport(open(timeout_seconds, error));
  if (!transport) fail(ErrorKind::kRankFailure, "cannot start MPI: {}", error);
  // Under a launcher that it does not know, MPI makes each process a job of its own.
  if (transport->world().size == 1) refuse_to_run_alone("MPI has found no other rank");
  return transport;
}

}  // namespace tilefuse::runtime
