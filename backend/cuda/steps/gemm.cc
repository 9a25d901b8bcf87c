#include "backend/cuda/steps/gemm.h"

#include "backend/cuda/steps/steps.h"
#include "ir/ops/matmul.h"

namespace tilefuse::cuda {
namespace {

// With `stacks_rows`, the batch must continue the rows.
std::optional<Gemm::Matrix> matrix_of(const ir::TensorView& operand, bool stacks_rows) {
  ir::TensorView view = operand;
  ir::coalesce_axes({&view, 1}, stacks_rows ? 1 : 2, 3);
  if (view.rank() > 3 || (stacks_rows && view.shape[0] > 1) || view.strides[0] < 0) return std::nullopt;
  for (const bool has_dense_rows : {true, false}) {
    const size_t inner = has_dense_rows ? 2 : 1;
    const size_t outer = has_dense_rows ? 1 : 2;
    const int64_t pitch = view.shape[outer] == 1 ? view.shape[inner] : view.strides[outer];
    if ((view.shape[inner] == 1 || view.strides[inner] == 1) && pitch >= view.shape[inner])
      return Gemm::Matrix{view.data, pitch, has_dense_rows, view.strides[0]};
  }
  return std::nullopt;
}

// Not all of the library's kernels do, and those that do may need whole words.
bool takes_bias(const Gemm& gemm, std::byte* bias) {
  uintptr_t bits = ir::bytes_of(gemm.type, gemm.a.pitch | gemm.b.pitch | gemm.columns);
  for (const std::byte* data : {bias, gemm.a.data, gemm.b.data}) bits |= reinterpret_cast<uintptr_t>(data);
  return gemm.batch == 1 && !gemm.a.scales && bits % sizeof(Words) == 0;
}

}  // namespace

Gemm gemm_of(Encoder& encoder, const ir::TensorView& a, const ir::TensorView& b, const ir::Extents& shape) {
  const int64_t depth = a.shape.back();
  const bool shares_b = b.count() == depth * shape.back();
  const auto matrix = [&](const ir::TensorView& view, bool stacks_rows) {
    if (const std::optional<Gemm::Matrix> as_it_is = matrix_of(view, stacks_rows)) return *as_it_is;
    const ir::TensorView dense = encoder.scratch(view.type, view.shape);
    copy(encoder, view, dense);
    return matrix_of(dense, stacks_rows).value();
  };
  const int64_t rows = shares_b ? row_count(a) : shape[shape.size() - 2];
  return {.type = a.type,
          .batch = shape.product() / rows / shape.back(),
          .rows = rows,
          .columns = shape.back(),
          .depth = depth,
          .a = matrix(ir::broadcast_batch(a, shape), shares_b),
          .b = matrix(shares_b ? b : ir::broadcast_batch(b, shape), false)};
}

std::span<const Operation> take_additions(Gemm& gemm, const Code& epilogue, const Views& sides,
                                          const ir::TensorView& output) {
  const auto take = [&](const Operation& operation) {
    using enum Operation::Action;
    const bool is_applied = operation.action == kApply || operation.action == kApplySwapped;
    if (!is_applied || operation.function != Function::kAdd || operation.source != Operation::Source::kInput)
      return false;
    const ir::TensorView& side = sides[operation.index - 1];
    if (side.type != output.type || !side.is_dense()) return false;
    const bool is_bias = side.count() == gemm.columns && side.rank() > 0 &&
                         side.shape.back() == gemm.columns && takes_bias(gemm, side.data);
    if (is_bias && !gemm.bias) {
      gemm.bias = side.data;
    } else if (!gemm.addend && side.count() == output.count()) {
      gemm.addend = side.data;
    } else {
      return false;
    }
    return true;
  };
  std::span rest(epilogue.operations, epilogue.length);
  while (!rest.empty() && take(rest.front())) rest = rest.subspan(1);
  return rest;
}

std::optional<Gemm> part_of(Gemm gemm, int64_t first_row, int64_t rows) {
  if (gemm.batch > 1 || gemm.a.scales) return first_row == 0 ? std::optional(gemm) : std::nullopt;
  const int64_t skipped = ir::bytes_of(gemm.type, first_row);
  gemm.rows = rows;
  gemm.a.data += skipped * (gemm.a.has_dense_rows ? gemm.a.pitch : 1);
  gemm.result += skipped * gemm.columns;
  if (gemm.addend) gemm.addend += skipped * gemm.columns;
  return gemm;
}

}  // namespace tilefuse::cuda
