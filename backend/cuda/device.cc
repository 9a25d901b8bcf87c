// The module's one export.
#include "backend/cuda/accelerator.h"
#include "backend/cuda/queue.h"
#include "backend/cuda/steps/steps.h"
#include "ir/ops/transfer.h"
#include "runtime/modules.h"

namespace tilefuse::cuda {
namespace {

// Nothing here but make_queue and open touches a GPU, so plans are compiled and inspected anywhere.
class Device final : public runtime::DiscreteDevice {
 public:
  explicit Device(const runtime::Device& host) : host_(host) {}

  std::string_view name() const override { return "cuda"; }
  const runtime::Device& host() const override { return host_; }

  runtime::Affinity affinity(const ir::Op& op, std::span<const ir::Type> inputs,
                             std::span<const ir::Type> outputs) const override {
    if (ir::is_transfer(op)) return runtime::Affinity::kLight;
    const StepKind* kind = kind_of(op);
    return kind && kind->takes({op, inputs, outputs.front()}) ? kind->affinity : runtime::Affinity::kNone;
  }

  bool declines(const ir::Op& op) const override {
    const StepKind* kind = kind_of(op);
    return kind && kind->trial && !(Trials::from_environment().*kind->trial);
  }

  std::unique_ptr<runtime::Accelerator> open(int rank) const override { return open_accelerator(rank); }

  std::unique_ptr<runtime::Queue> make_queue(const runtime::QueueOptions& options) const override {
    return cuda::make_queue(host_, options);
  }

  // Tiles depend on the GPU.
  runtime::KernelSummary summarize(const runtime::Plan& /*plan*/, const runtime::Step& /*step*/,
                                   std::optional<ir::Bindings> /*symbols*/) const override {
    return {.is_tuned = true};
  }

  // The GPU packs its own weights, so any packed ones are those of the host's steps.
  SharedBytes pack(std::string_view layout, const ir::TensorView& weight) const override {
    return host_.pack(layout, weight);
  }
  int64_t packed_bytes(std::string_view layout, ElementType type, const ir::Extents& shape) const override {
    return host_.packed_bytes(layout, type, shape);
  }

 private:
  const runtime::Device& host_;
};

}  // namespace

extern "C" [[gnu::visibility("default")]] const runtime::Device* tilefuse_open_device_1(
    const runtime::Device& host) {
  static const Device device(host);
  return &device;
}

static_assert(std::same_as<decltype(&tilefuse_open_device_1), runtime::OpenDevice>);

}  // namespace tilefuse::cuda
