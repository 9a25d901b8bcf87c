#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>

#include "runtime/transports.h"
#include "support/error.h"

namespace tilefuse::runtime {
namespace {

// It lies beside this library. It is never unloaded, since MPI lasts until the process exits. Open MPI's own
// plugins need RTLD_GLOBAL.
OpenTransport load_module() {
  Dl_info own{};
  dladdr(reinterpret_cast<void*>(&load_module), &own);
  const auto path = std::filesystem::path(own.dli_fname).replace_filename("libtilefuse_mpi.so");
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
  return module ? reinterpret_cast<OpenTransport>(dlsym(module, kOpenTransportSymbol)) : nullptr;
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
