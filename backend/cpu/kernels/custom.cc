#include "ir/ops/custom.h"

#include "backend/cpu/kernels/kernels.h"

namespace tilefuse::cpu {
namespace {

class UsersKernel final : public TiledKernel {
 public:
  UsersKernel(const KernelContext& context, const ir::Custom& op)
      : TiledKernel(context), kernel_(op.make_kernel()) {}

  void run(const Tile& tile) const override { kernel_->run(tile.index); }

 private:
  Work divide(const ir::Evaluation& tensors) override {
    // A report binds shapes alone, of which no tensor can be made for the user.
    if (std::ranges::none_of(tensors.outputs, &ir::TensorView::data)) return {};
    return {.tiles = {kernel_->bind(tensors)}};
  }

  std::unique_ptr<ir::CustomKernel> kernel_;
};

}  // namespace

KernelPointer make_custom(const KernelContext& context) {
  const auto* op = context.step.op.as<ir::Custom>();
  return op ? std::make_unique<UsersKernel>(context, *op) : nullptr;
}

}  // namespace tilefuse::cpu
