#include "tilefuse/version.h"

#include "backend/cpu/device.h"
#include "runtime/plan_file.h"
#include "runtime/transports.h"

namespace tilefuse {

std::string_view version() { return TILEFUSE_VERSION; }
int plan_format_version() { return runtime::kPlanFormatVersion; }
std::string_view instruction_set() { return cpu::default_primitives().name; }

std::vector<std::string> modules() {
  return runtime::has_mpi_module() ? std::vector<std::string>{"mpi"} : std::vector<std::string>();
}

}  // namespace tilefuse
