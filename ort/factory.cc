// The plugin's entry points. It offers one provider, for the CPU and in the CPU's own memory.
#include <cstring>
#include <memory>
#include <span>

#include "ort/provider.h"
#include "tilefuse/version.h"

namespace tilefuse::ort {
namespace {

// In 1.24, the partitions of two graphs get the same names, which then collide. 1.32 is known to be sound.
bool host_tells_graphs_apart = false;

OrtStatus* list_devices(OrtEpFactory* factory, const OrtHardwareDevice* const* hardware,
                        size_t hardware_count, OrtEpDevice** devices, size_t room, size_t* count) noexcept {
  return status_of([&] {
    *count = 0;
    for (const OrtHardwareDevice* device : std::span(hardware, hardware_count)) {
      if (*count == room || Ort::ConstHardwareDevice(device).Type() != OrtHardwareDeviceType_CPU) continue;
      Ort::ThrowOnError(Ort::GetEpApi().CreateEpDevice(factory, device, nullptr, nullptr, devices));
      *count = 1;
      return;
    }
  });
}

OrtStatus* create_provider(OrtEpFactory* /*factory*/, const OrtHardwareDevice* const* /*hardware*/,
                           const OrtKeyValuePairs* const* /*metadata*/, size_t /*count*/,
                           const OrtSessionOptions* options, const OrtLogger* logger,
                           OrtEp** provider) noexcept {
  return status_of(
      [&] { *provider = std::make_unique<Provider>(options, logger, host_tells_graphs_apart).release(); });
}

// For what the host can do without, which is the last argument.
template <class Result>
OrtStatus* none(Result** result) {
  *result = nullptr;
  return nullptr;
}

OrtEpFactory make_factory() {
  return {
      .ort_version_supported = ORT_API_VERSION,
      .GetName = [](const OrtEpFactory*) noexcept { return kProviderName; },
      .GetVendor = [](const OrtEpFactory*) noexcept { return "tilefuse"; },
      .GetSupportedDevices = list_devices,
      .CreateEp = create_provider,
      .ReleaseEp = [](OrtEpFactory*, OrtEp* provider) noexcept { delete static_cast<Provider*>(provider); },
      .GetVendorId = [](const OrtEpFactory*) noexcept { return uint32_t{0}; },
      .GetVersion = [](const OrtEpFactory*) noexcept { return TILEFUSE_VERSION; },
      .CreateAllocator = [](OrtEpFactory*, const OrtMemoryInfo*, const OrtKeyValuePairs*,
                            OrtAllocator** result) noexcept { return none(result); },
      .ReleaseAllocator = [](OrtEpFactory*, OrtAllocator*) noexcept {},
      .CreateDataTransfer = [](OrtEpFactory*, OrtDataTransferImpl** result) noexcept { return none(result); },
      .IsStreamAware = [](const OrtEpFactory*) noexcept { return false; },
  };
}

}  // namespace
}  // namespace tilefuse::ort

// NOLINTBEGIN(readability-identifier-naming): the host looks for these names.
extern "C" [[gnu::visibility("default")]] OrtStatus* CreateEpFactories(const char* /*registration*/,
                                                                       const OrtApiBase* host,
                                                                       const OrtLogger* /*logger*/,
                                                                       OrtEpFactory** factories, size_t room,
                                                                       size_t* count) {
  const OrtApi* api = host->GetApi(ORT_API_VERSION);
  if (!api) return host->GetApi(1)->CreateStatus(ORT_FAIL, "tilefuse needs ONNX Runtime 1.24 or later");
  Ort::InitApi(api);
  tilefuse::ort::host_tells_graphs_apart = strverscmp(host->GetVersionString(), "1.32") >= 0;
  static OrtEpFactory factory = tilefuse::ort::make_factory();
  *count = std::min<size_t>(room, 1);
  std::fill_n(factories, *count, &factory);
  return nullptr;
}

extern "C" [[gnu::visibility("default")]] OrtStatus* ReleaseEpFactory(OrtEpFactory* /*factory*/) {
  return nullptr;
}
// NOLINTEND(readability-identifier-naming)
