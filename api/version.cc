#include "tilefuse/version.h"

#include "api/bridge.h"
#include "backend/cpu/device.h"
#include "runtime/communicator.h"
#include "runtime/modules.h"
#include "runtime/plan_file.h"
#include "runtime/transports.h"

namespace tilefuse {

std::string_view version() { return TILEFUSE_VERSION; }
int plan_format_version() { return runtime::kPlanFormatVersion; }
std::string_view instruction_set() { return cpu::default_instruction_set().name; }

std::vector<ElementType> element_types() {
  std::vector<ElementType> types;
  for (int64_t number = 0; number <= std::to_underlying(ElementType::kHifloat8); ++number) {
    if (const std::optional<ElementType> type = ir::element_type_numbered(number)) types.push_back(*type);
  }
  return types;
}

std::vector<std::string> modules() {
  std::vector<std::string> found;
  if (runtime::has_mpi_module()) found.emplace_back("mpi");
  for (const std::string_view module : api::kDeviceModules) {
    if (runtime::find_in_module(module, runtime::kOpenDeviceSymbol)) found.emplace_back(module);
  }
  return found;
}

bool is_target_usable(std::string_view target) {
  try {
    const auto alone = std::make_shared<runtime::Communicator>(std::move(runtime::connect_threads(1).front()),
                                                               std::chrono::seconds(1));
    return api::find_device(target).make_queue({.threads = 1, .communicator = alone}) != nullptr;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace tilefuse
