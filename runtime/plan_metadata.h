// Translates between a Plan and the messages of plan.proto.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "runtime/device.h"
#include "runtime/plan.h"

namespace tilefuse::runtime {

// Gives the device for a plan's target, or throws.
using DeviceFinder = std::function<const Device&(std::string_view target)>;

std::string encode_metadata(const Plan& plan, std::span<const uint64_t> weight_offsets);

// The plan's weights are slices of `weights`, which is not read.
Plan decode_metadata(std::string_view metadata, const SharedBytes& weights, const DeviceFinder& find_device);

}  // namespace tilefuse::runtime
