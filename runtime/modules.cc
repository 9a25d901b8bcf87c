#include "runtime/modules.h"

#include <dlfcn.h>

#include <filesystem>

#include "support/error.h"

namespace tilefuse::runtime {

// Modules lie beside this library, and are never unloaded, since what they start lasts until the process
// exits. Open MPI's own plugins need RTLD_GLOBAL.
void* find_in_module(std::string_view module, const char* symbol) {
  Dl_info own{};
  dladdr(reinterpret_cast<void*>(&find_in_module), &own);
  const auto path =
      std::filesystem::path(own.dli_fname).replace_filename(fmt::format("libtilefuse_{}.so", module));
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
  return library ? dlsym(library, symbol) : nullptr;
}

const Device& load_device(std::string_view module, const Device& host) {
  const auto open = reinterpret_cast<OpenDevice>(find_in_module(module, kOpenDeviceSymbol));
  if (!open) fail(ErrorKind::kUnsupported, "cannot load the module for the target {}: {}", module, dlerror());
  return *open(host);
}

}  // namespace tilefuse::runtime
