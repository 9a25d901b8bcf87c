#include "tilefuse/version.h"

#include "backend/cpu/device.h"
#include "runtime/plan_file.h"

namespace tilefuse {

std::string_view version() { return TILEFUSE_VERSION; }
int plan_format_version() { return runtime::kPlanFormatVersion; }
std::string_view instruction_set() { return cpu::default_primitives().name; }

}  // namespace tilefuse
