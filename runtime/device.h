// What the scheduler and the runtime need from a back end.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "runtime/plan.h"

namespace tilefuse::runtime {

// One step, ready to run on the queue that made it. It belongs to one session.
class Kernel {
 public:
  virtual ~Kernel() = default;

  // Sets the tensors for all runs until the next call. The spans stay valid until then.
  virtual void bind(const ir::Evaluation& tensors) = 0;
};

class Queue {
 public:
  virtual ~Queue() = default;

  // The plan must outlive the kernel.
  virtual std::unique_ptr<Kernel> load(const Plan& plan, const Step& step) = 0;
  // Runs the kernels in order, and returns when the last has finished or one has failed. If `seconds`
  // is not empty, each kernel's time is added to its entry.
  virtual void run(std::span<const std::unique_ptr<Kernel>> kernels, std::span<double> seconds) = 0;
};

// How a device will run a step.
struct KernelSummary {
  bool is_tuned;     // If not, the step runs on its op's plain `evaluate`.
  std::string tile;  // Empty where there is nothing to tell.
};

class Device {
 public:
  virtual ~Device() = default;

  virtual std::string_view name() const = 0;
  // 0 threads means one for each core.
  virtual std::unique_ptr<Queue> make_queue(int threads) const = 0;
  // Tiles depend on the sizes, so they are told only for `symbols` that have passed the plan's checks.
  virtual KernelSummary summarize(const Plan& plan, const Step& step,
                                  std::optional<ir::Bindings> symbols) const = 0;

  // The layout in which an op would like a constant operand. It must accept kRowMajor as well.
  virtual std::string_view preferred_layout(const ir::Op& op, std::span<const ir::Type> inputs,
                                            size_t operand) const = 0;
  // These take any layout that preferred_layout gives, but kRowMajor.
  virtual SharedBytes pack(std::string_view layout, const ir::TensorView& weight) const = 0;
  virtual int64_t packed_bytes(std::string_view layout, ElementType type, const ir::Extents& shape) const = 0;
};

}  // namespace tilefuse::runtime
