// Translates between a Plan and the messages of plan.proto.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/device.h"
#include "runtime/plan.h"
#include "tilefuse/model_info.h"

namespace tilefuse::runtime {

// Gives the device for a plan's target, or throws.
using DeviceFinder = std::function<const Device&(std::string_view target)>;

// Where a weight lies among those in the file.
using WeightOffset = std::function<uint64_t(const Weight& weight)>;

struct Metadata {
  Shards shards;
  ModelInfo model;
  std::vector<uint64_t> block_checksums;
};

std::string encode_metadata(const Shards& shards, const ModelInfo& model, const WeightOffset& offset_of,
                            std::span<const uint64_t> block_checksums);

// The plans' weights are slices of `weights`, which is not read.
Metadata decode_metadata(std::string_view metadata, const SharedBytes& weights,
                         const DeviceFinder& find_device);

}  // namespace tilefuse::runtime
