#include "backend/cuda/constants.h"

#include <fmt/format.h>

#include <mutex>
#include <unordered_map>

namespace tilefuse::cuda {

Memory share_constant(const Gpu& gpu, const Constant& constant, const std::function<void(std::byte*)>& fill) {
  static std::recursive_mutex mutex;  // Filling one may take another.
  static std::unordered_map<std::string, std::weak_ptr<std::byte>> known;
  const std::scoped_lock lock(mutex);
  const std::string key = fmt::format("{} {}", gpu.ordinal, constant.key);
  if (Memory memory = known[key].lock()) return memory;

  const auto held = std::make_shared<std::pair<Memory, std::vector<SharedBytes>>>(
      gpu.allocate(constant.bytes), constant.weights);
  Memory memory(held, held->first.get());
  fill(memory.get());
  std::erase_if(known, [](const auto& entry) { return entry.second.expired(); });
  known[key] = memory;
  return memory;
}

Memory upload(const Gpu& gpu, const Stream& stream, const SharedBytes& weight) {
  const int64_t bytes = std::ssize(weight.bytes);
  return share_constant(gpu, {fmt::format("{} {}", fmt::ptr(weight.bytes.data()), bytes), {weight}, bytes},
                        [&](std::byte* memory) {
                          stream.copy(memory, weight.bytes.data(), bytes);
                          stream.finish();
                        });
}

}  // namespace tilefuse::cuda
