// What the scheduler and the runtime need from a back end.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "runtime/plan.h"

namespace tilefuse::runtime {

class Communicator;
class Trace;

// One step, ready to run on the queue that made it. It belongs to one session.
class Kernel {
 public:
  virtual ~Kernel() = default;

  // Sets the tensors for all runs until the next call. The spans stay valid until then.
  virtual void bind(const ir::Evaluation& tensors) = 0;
};

// One rank's way to run steps. A collective is a step like any other, which the queue may overlap with the
// computing inside it.
class Queue {
 public:
  using Kernels = std::span<const std::unique_ptr<Kernel>>;

  virtual ~Queue() = default;

  // The plan must outlive the kernel.
  virtual std::unique_ptr<Kernel> load(const Plan& plan, const Step& step) = 0;
  // Takes all the memory that the kernels need. It must follow any change to their tensors.
  virtual void prepare(Kernels kernels) = 0;
  // Runs the kernels in order, and returns when the last has finished or one has failed. A trace
  // counts their steps on from `first_step`.
  virtual void run(Kernels kernels, Trace* trace, size_t first_step) = 0;
  // Memory where the device's steps read best, with any contents. Throws kOutOfMemory.
  virtual std::shared_ptr<std::byte> allocate(int64_t bytes) { return reserve_pages(bytes); }
};

struct QueueOptions {
  int threads = 0;                             // 0 means this rank's share of the cores.
  std::shared_ptr<Communicator> communicator;  // A queue needs one, even if its rank is alone.
  uint64_t plan_checksum = 0;                  // If not 0, the other ranks must have the same.
};

// How a device will run a step.
struct KernelSummary {
  bool is_tuned;     // If not, the step runs on its op's plain `evaluate`.
  std::string tile;  // Empty where there is nothing to tell.
};

// How much an op gains from leaving the host for a device.
enum class Affinity {
  kNone,   // The device cannot run it.
  kLight,  // Less than a transfer of its operands would cost.
  kHeavy,
};

struct TypedOp {
  const ir::Op& op;
  ir::Types inputs;
};

class Device {
 public:
  virtual ~Device() = default;

  // A device with memory of its own has a host, which runs the steps that it does not take.
  virtual const Device& host() const { return *this; }
  virtual Affinity affinity(const ir::Op& /*op*/, std::span<const ir::Type> /*inputs*/,
                            std::span<const ir::Type> /*outputs*/) const {
    return Affinity::kNone;
  }
  // The one of the two that runs a step.
  const Device& executor(bool is_on_device) const { return is_on_device ? *this : host(); }

  virtual std::string_view name() const = 0;
  // Whether a product of two operands' codes is summed exactly even if they have scales.
  virtual bool sums_scaled_codes_exactly() const { return false; }
  virtual std::unique_ptr<Queue> make_queue(const QueueOptions& options) const = 0;
  // Tiles depend on the sizes, so they are told only for `symbols` that have passed the plan's checks.
  virtual KernelSummary summarize(const Plan& plan, const Step& step,
                                  std::optional<ir::Bindings> symbols) const = 0;

  // These two decide what a step's Tuning records. The producer's result has its channels last.
  virtual bool suits_winograd(const TypedOp& /*step*/) const { return false; }
  virtual bool can_inline(const TypedOp& /*producer*/, const TypedOp& /*reader*/, size_t /*operand*/) const {
    return false;
  }

  // Whether an op can read a constant operand in a layout besides kRowMajor, which all can. Saved plans rely
  // on this, so a later release may accept more, but never less.
  virtual bool accepts_layout(const ir::Op& /*op*/, std::span<const ir::Type> /*inputs*/, size_t /*operand*/,
                              std::string_view /*layout*/) const {
    return false;
  }
  // The accepted layout that new plans get. It may change at any time.
  virtual std::string_view preferred_layout(const ir::Op& /*op*/, std::span<const ir::Type> /*inputs*/,
                                            size_t /*operand*/) const {
    return kRowMajor;
  }
  // These take any accepted layout but kRowMajor.
  virtual SharedBytes pack(std::string_view layout, const ir::TensorView& weight) const = 0;
  virtual int64_t packed_bytes(std::string_view layout, ElementType type, const ir::Extents& shape) const = 0;
};

}  // namespace tilefuse::runtime
