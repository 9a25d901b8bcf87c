// The optional parts of tilefuse, which are libraries of their own so that nobody else needs what they link.
#pragma once

#include <string_view>

#include "runtime/device.h"

namespace tilefuse::runtime {

// A symbol of the module with this name, or else null, and dlerror() tells why.
void* find_in_module(std::string_view module, const char* symbol);

// What a device's module exports under this name. The device lasts for ever.
using OpenDevice = const Device* (*)(const Device& host);
inline constexpr const char* kOpenDeviceSymbol = "tilefuse_open_device_1";

// Throws kUnsupported if the module cannot be loaded. It needs neither the hardware nor a driver.
const Device& load_device(std::string_view module, const Device& host);

}  // namespace tilefuse::runtime
