#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/vector_program.h"
#include "ir/ops/elementwise.h"

namespace tilefuse::cpu {
namespace {

class MapKernel final : public TiledKernel {
 public:
  MapKernel(const KernelContext& context, const ir::Program& program, size_t input_count)
      : TiledKernel(context), program_(program, context.simd), views_(1 + input_count) {}

  void run(const Tile& tile) const override {
    const Grid::Cell cell = grid_[tile.index];
    ProgramInputs inputs;
    inputs.add(std::span(views_).subspan(1), cell);
    program_.run(inputs, cell.rows.size, cell.columns.size, matrix_at(views_[0], cell), tile.scratch);
  }

 private:
  Work divide(const ir::Evaluation& tensors) override {
    views_[0] = tensors.output();
    for (size_t i = 1; i < views_.size(); ++i)
      views_[i] = tensors.inputs[i - 1].broadcast_to(views_[0].shape);
    grid_ = arrange_for_streaming(views_);
    return {.tiles = {grid_.count()}, .scratch_floats = program_.scratch_floats()};
  }

  VectorProgram program_;
  std::vector<ir::TensorView> views_;  // The output, then the inputs.
  Grid grid_;
};

}  // namespace

KernelPointer make_map(const KernelContext& context) {
  const std::optional<ir::Program> program =
      ir::program_of(context.step.op, context.plan.types_of(context.step.inputs));
  if (!program || program->empty() || !program->fits_float_lanes()) return nullptr;
  return make_program_kernel(context, *program, context.step.inputs.size());
}

KernelPointer make_program_kernel(const KernelContext& context, const ir::Program& program,
                                  size_t input_count) {
  return std::make_unique<MapKernel>(context, program, input_count);
}

}  // namespace tilefuse::cpu
