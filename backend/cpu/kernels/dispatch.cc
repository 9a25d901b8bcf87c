#include "backend/cpu/kernels/kernels.h"

namespace tilefuse::cpu {
namespace {

class PlainKernel final : public TiledKernel {
 public:
  using TiledKernel::TiledKernel;

  void run(const Tile& /*tile*/) const override {
    for (const ir::TensorView& output : tensors_.outputs) ir::clear_padding(output);
    step().op.evaluate(tensors_);
  }

 private:
  Work divide(const ir::Evaluation& tensors) override {
    tensors_ = tensors;
    return {.tiles = {1}};
  }

  ir::Evaluation tensors_;
};

}  // namespace

KernelPointer make_tuned_kernel(const KernelContext& context) {
  if (KernelPointer kernel = make_custom(context)) return kernel;
  // Tiles could meet in the middle of a byte.
  if (ir::is_sub_byte(context.plan.values[context.step.outputs.front()].type.element)) return nullptr;
  for (const auto make : kKernelMakers) {
    if (KernelPointer kernel = make(context)) return kernel;
  }
  return nullptr;
}

KernelPointer make_kernel(const KernelContext& context) {
  KernelPointer tuned = make_tuned_kernel(context);
  return tuned ? std::move(tuned) : std::make_unique<PlainKernel>(context);
}

}  // namespace tilefuse::cpu
