// What a device with memory of its own offers besides running plans.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/device.h"

namespace tilefuse::runtime {

// One rank's GPU, between runs. Each call has finished when it returns, and any thread may make a const one.
class Accelerator {
 public:
  // More would take `find_largest` longer than a download takes.
  static constexpr int64_t kMostLargest = 65;

  virtual ~Accelerator() = default;

  virtual int ordinal() const = 0;
  virtual int64_t free_bytes() const = 0;
  // Throws kOutOfMemory.
  virtual std::shared_ptr<std::byte> allocate(int64_t bytes) const = 0;
  // Whether the address is in the memory of this or another GPU, which the host cannot touch.
  virtual bool is_device_memory(const std::byte* address) const = 0;
  // Either address may be in any memory.
  virtual void copy(std::byte* to, const std::byte* from, int64_t bytes) const = 0;

  // The driver's handle of a stream, and a way to wait for what others have enqueued on it.
  virtual void* stream() const = 0;
  virtual void synchronize() const = 0;

  // As ir::copy_elements, from the host's memory to the GPU's.
  virtual void upload(const ir::TensorView& from, const ir::TensorView& to) = 0;
  // Gives the `count` largest of each dense row of a float32 matrix on the GPU, in the order of their
  // positions. NaN is the largest of all, and of equal values the first is the larger.
  virtual void find_largest(const ir::TensorView& matrix, int64_t count, std::span<float> values,
                            std::span<int64_t> positions) = 0;
};

// Every Device that is not its own host is one of these.
class DiscreteDevice : public Device {
 public:
  virtual std::unique_ptr<Accelerator> open(int rank) const = 0;
  // Whether new plans leave an op to the host, although the device runs it in a plan that says so.
  virtual bool declines(const ir::Op& op) const = 0;
};

// Null for the CPU.
inline const DiscreteDevice* as_discrete(const Device& device) {
  return &device.host() == &device ? nullptr : static_cast<const DiscreteDevice*>(&device);
}

// For each of a plan's inputs, and then each of its outputs, whether a step on the host touches it. Any other
// may lie in the device's memory.
std::vector<bool> touched_by_host(const Plan& plan);

}  // namespace tilefuse::runtime
