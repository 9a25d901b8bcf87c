// Conversions between the public types and the internal ones.
#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/device.h"
#include "runtime/plan_file.h"
#include "support/forks.h"
#include "tilefuse/plan.h"

namespace tilefuse {

struct Plan::Impl {
  Impl(runtime::Shards compiled, ModelInfo info, std::vector<std::filesystem::path> files = {});
  explicit Impl(runtime::LoadedPlan loaded);

  // Must precede any run with these options. It reads the weights that the caller's ranks need, and refuses
  // to leave out ranks that a launcher has started.
  void prepare_to_run(const runtime::QueueOptions& options) const;
  void save(const std::filesystem::path& path) const;
  // For a plan that was never saved, the first call reads all the weights.
  uint64_t checksum() const;

  runtime::Shards shards;
  ModelInfo model;
  std::vector<TensorInfo> inputs;
  std::vector<TensorInfo> outputs;
  std::vector<std::filesystem::path> sources;

 private:
  std::shared_ptr<runtime::WeightReader> weights_;  // If it was loaded.
  mutable ForkSafeMutex mutex_;
  mutable std::optional<uint64_t> checksum_;
};

namespace api {

// The targets besides the CPU, each of which is a module of that name.
inline constexpr std::array<std::string_view, 1> kDeviceModules{"cuda"};

const runtime::Device& find_device(std::string_view target);

// Throws kInvalidArgument for a negative size.
void check_dims(const Dims& dims);
// Throws kInvalidArgument for a number of ranks that one process or one plan cannot have.
void check_ranks(int ranks);

// Gives the bytes of a dense tensor at `data`. Throws kInvalidArgument if none can lie there.
int64_t check_memory(ElementType type, const ir::Extents& shape, const void* data);

ir::TensorView view_of(const Tensor& tensor);
// The tensor must be dense.
Tensor to_public(const ir::Tensor& tensor);
TensorInfo to_public(const ir::Port& port);
std::vector<TensorInfo> to_public(std::span<const ir::Port> ports);

}  // namespace api
}  // namespace tilefuse
