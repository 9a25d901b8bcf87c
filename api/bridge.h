// Between the public types and the inner ones.
#pragma once

#include <array>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/device.h"
#include "tilefuse/plan.h"

namespace tilefuse {

struct Plan::Impl {
  explicit Impl(runtime::Shards compiled, std::optional<uint64_t> known_checksum = {});

  // For a plan that was never saved, the first call reads all the weights.
  uint64_t checksum() const;

  runtime::Shards shards;
  std::vector<TensorInfo> inputs;
  std::vector<TensorInfo> outputs;

 private:
  mutable std::mutex mutex_;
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
