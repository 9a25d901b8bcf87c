// A plan on disk: a header, the metadata, then the weights. See docs/plan-format.md.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>

#include "runtime/plan.h"
#include "runtime/plan_metadata.h"
#include "runtime/weight_reader.h"

namespace tilefuse::runtime {

inline constexpr uint32_t kPlanFormatVersion = 1;

// Whether the file starts as a plan does, sound or not.
bool is_plan_file(const std::filesystem::path& path);

// The same plans always give the same bytes. The file appears whole or not at all.
void save_plan(const Shards& shards, const ModelInfo& model, const std::filesystem::path& path);
// These are of the whole file, were it saved. They read all the weights.
uint64_t checksum_of(const Shards& shards, const ModelInfo& model);
int64_t file_bytes_of(const Shards& shards, const ModelInfo& model);

struct LoadedPlan {
  Shards shards;
  ModelInfo model;
  uint64_t checksum;
  std::shared_ptr<WeightReader> weights;
};

// Reads and checks the metadata. No weight may be touched before `weights` has read it.
LoadedPlan load_plan(const std::filesystem::path& path, const DeviceFinder& find_device);

}  // namespace tilefuse::runtime
