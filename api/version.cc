#include "tilefuse/version.h"

#include "api/bridge.h"
#include "backend/cpu/device.h"
#include "runtime/modules.h"
#include "runtime/plan_file.h"
#include "runtime/transports.h"

namespace tilefuse {

std::string_view version() { return TILEFUSE_VERSION; }
int plan_format_version() { return runtime::kPlanFormatVersion; }
std::string_view instruction_set() { return cpu::default_instruction_set().name; }

std::vector<std::string> modules() {
  std::vector<std::string> found;
  if (runtime::has_mpi_module()) found.emplace_back("mpi");
  for (const std::string_view module : api::kDeviceModules) {
    if (runtime::find_in_module(module, runtime::kOpenDeviceSymbol)) found.emplace_back(module);
  }
  return found;
}

}  // namespace tilefuse
