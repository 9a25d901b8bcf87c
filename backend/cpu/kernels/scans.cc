// Running sums, and reductions of integers. Both go along an axis one element at a time, for many lines at
// once.
#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/native_types.h"
#include "backend/cpu/tiling.h"
#include "ir/ops/reductions.h"

namespace tilefuse::cpu {
namespace {

constexpr int64_t kMostLines = 256;

// Sums of floats are in double, as they are defined. Those of integers wrap.
template <class T>
using Total = std::conditional_t<std::is_floating_point_v<T>, double, uint64_t>;

template <class T>
T read(const Matrix& matrix, int64_t row, int64_t column) {
  return static_cast<T>(reinterpret_cast<const Stored<T>*>(
      matrix.data)[row * matrix.row_stride + column * matrix.column_stride]);
}

template <class T>
void write(const Matrix& matrix, int64_t row, int64_t column, T value) {
  reinterpret_cast<Stored<T>*>(matrix.data)[row * matrix.row_stride + column * matrix.column_stride] = value;
}

// A tile's lines lie in the columns of its matrices, and the axis runs down their rows.
class LinesKernel : public TiledKernel {
 protected:
  using TiledKernel::TiledKernel;

  // The views have the shape of the lines' first elements. Lines that are dense go one at a time.
  Work arrange(const ir::TensorView& output, const ir::TensorView& input, int64_t length, bool are_dense) {
    constexpr int64_t kTileElements = 16384;
    views_ = {output, input};
    ir::coalesce_axes(views_, 0, 2);
    const ir::Extents& shape = views_[0].shape;
    const int64_t lines = std::max<int64_t>(kTileElements / (length + 1), are_dense ? 1 : kPanel);
    const Partition columns = Partition::even(shape.back(), std::min(lines, kMostLines));
    grid_ = {shape.first(shape.size() - 2), Partition::even(shape[shape.size() - 2], lines / columns.piece),
             columns};
    together_ = are_dense ? 1 : columns.piece;
    return {.tiles = {grid_.count()}};
  }

  void for_each_group(const Tile& tile, const auto& visit) const {
    const Grid::Cell cell = grid_[tile.index];
    const Matrix output = matrix_at(views_[0], cell);
    const Matrix input = matrix_at(views_[1], cell);
    for (int64_t row = 0; row < cell.rows.size; ++row) {
      for (int64_t column = 0; column < cell.columns.size; column += together_)
        visit(output.at(row, column), input.at(row, column), std::min(together_, cell.columns.size - column));
    }
  }

 private:
  std::array<ir::TensorView, 2> views_;
  Grid grid_;
  int64_t together_ = 1;
};

template <class T>
class RunningSumKernel final : public LinesKernel {
 public:
  RunningSumKernel(const KernelContext& context, const ir::CumulativeSum& op)
      : LinesKernel(context), op_(op) {}

  void run(const Tile& tile) const override {
    for_each_group(tile, [&](Matrix to, Matrix from, int64_t lines) {
      to.row_stride = to_stride_;
      from.row_stride = from_stride_;
      const auto step = [&, exclusive = op_.exclusive](Total<T>& total, int64_t row, int64_t line) {
        const Total<T> before = std::exchange(total, total + static_cast<Total<T>>(read<T>(from, row, line)));
        write(to, row, line, static_cast<T>(exclusive ? before : total));
      };
      const int64_t length = length_;
      if (lines == 1) {
        Total<T> total = 0;
        for (int64_t row = 0; row < length; ++row) step(total, row, 0);
        return;
      }
      std::array<Total<T>, kMostLines> totals;
      std::fill_n(totals.begin(), lines, 0);
      for (int64_t row = 0; row < length; ++row) {
        for (int64_t line = 0; line < lines; ++line) step(totals[line], row, line);
      }
    });
  }

 private:
  Work divide(const ir::Evaluation& tensors) override {
    const ir::TensorView& input = tensors.inputs[0];
    length_ = input.shape[op_.axis];
    from_stride_ = input.strides[op_.axis];
    to_stride_ = tensors.output().strides[op_.axis];
    return arrange(tensors.output().narrowed(op_.axis, 0, 1), input.narrowed(op_.axis, 0, 1), length_,
                   to_stride_ == 1);
  }

  const ir::CumulativeSum& op_;
  int64_t length_ = 0;
  int64_t from_stride_ = 0;
  int64_t to_stride_ = 0;
};

template <class T>
class IntegerReduceKernel final : public LinesKernel {
 public:
  IntegerReduceKernel(const KernelContext& context, const ir::Reduce& op, ElementType type)
      : LinesKernel(context),
        op_(op),
        identity_(static_cast<T>(ir::monoid_of(op.reduction, type).identity.as_integer())) {}

  void run(const Tile& tile) const override {
    switch (op_.reduction) {
      case ir::Reduction::kMin: return reduce(tile, [](T x, T y) { return std::min(x, y); });
      case ir::Reduction::kMax: return reduce(tile, [](T x, T y) { return std::max(x, y); });
      default:
        return reduce(tile, [](T x, T y) {
          return static_cast<T>(static_cast<uint64_t>(x) + static_cast<uint64_t>(y));
        });
    }
  }

 private:
  void reduce(const Tile& tile, const auto& combine) const {
    const int64_t length = group_.shape.back();
    for_each_group(tile, [&](const Matrix& to, Matrix from, int64_t lines) {
      from.row_stride = group_.strides.back();
      std::array<T, kMostLines> totals;
      std::fill_n(totals.begin(), lines, identity_);
      ir::for_each_index(group_.shape.first(group_.rank() - 1), [&](const ir::Extents& outer) {
        const Matrix run = from.moved(group_.offset_of(outer));
        for (int64_t line = 0; line < lines; ++line) {
          T total = totals[line];
          for (int64_t row = 0; row < length; ++row) total = combine(total, read<T>(run, row, line));
          totals[line] = total;
        }
      });
      for (int64_t line = 0; line < lines; ++line) write(to, 0, line, totals[line]);
    });
  }

  Work divide(const ir::Evaluation& tensors) override {
    ir::TensorView first = group_ = tensors.inputs[0];
    first.shape = tensors.output().shape;
    for (int64_t axis = 0; axis < std::ssize(group_.shape); ++axis) {
      if (!std::ranges::contains(op_.axes, axis)) group_.shape[axis] = 1;
    }
    ir::coalesce_axes({&group_, 1}, 0, 1);
    return arrange(tensors.output(), first, group_.count(), /*are_dense=*/false);
  }

  const ir::Reduce& op_;
  T identity_;
  ir::TensorView group_;  // The elements that make up the first result.
};

}  // namespace

KernelPointer make_scan(const KernelContext& context) {
  const auto* sum = context.step.op.as<ir::CumulativeSum>();
  const auto* reduce = context.step.op.as<ir::Reduce>();
  if (!sum && !reduce) return nullptr;
  const ElementType type = context.plan.values[context.step.inputs[0]].type.element;
  if (sum && type == ElementType::kFloat32) return std::make_unique<RunningSumKernel<float>>(context, *sum);
  if (sum && type == ElementType::kInt32) return std::make_unique<RunningSumKernel<int32_t>>(context, *sum);
  if (sum)
    return type == ElementType::kInt64 ? std::make_unique<RunningSumKernel<int64_t>>(context, *sum) : nullptr;
  if (reduce->reduction == ir::Reduction::kMean || reduce->reduction == ir::Reduction::kProduct)
    return nullptr;
  KernelPointer kernel;
  with_integer_type(
      type, [&]<class T>(T) { kernel = std::make_unique<IntegerReduceKernel<T>>(context, *reduce, type); });
  return kernel;
}

}  // namespace tilefuse::cpu
