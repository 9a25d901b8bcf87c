#include <dlfcn.h>

#include <cstdlib>

#include "runtime/modules.h"
#include "runtime/transports.h"
#include "support/error.h"

namespace tilefuse::runtime {
namespace {

OpenTransport load_module() {
  return reinterpret_cast<OpenTransport>(find_in_module("mpi", kOpenTransportSymbol));
}

}  // namespace

bool was_started_by_launcher() { return std::getenv("OMPI_COMM_WORLD_SIZE") || std::getenv("PMIX_RANK"); }

bool has_mpi_module() { return load_module() != nullptr; }

std::unique_ptr<Transport> connect_mpi() {
  const OpenTransport open = load_module();
  if (!open) fail(ErrorKind::kUnsupported, "cannot load the MPI module: {}", dlerror());
  std::string error;
  std::unique_ptr<Transport> transport(open(error));
  if (!transport) fail(ErrorKind::kRankFailure, "cannot start MPI: {}", error);
  return transport;
}

}  // namespace tilefuse::runtime
