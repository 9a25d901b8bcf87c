// Interpolate in float32, along one to three axes. A first phase copies the images with their channels last,
// so that each corner of a point is one row of floats.
#include "ir/ops/interpolate.h"

#include <cmath>
#include <cstring>

#include "backend/cpu/float4.h"
#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/tiling.h"

namespace tilefuse::cpu {
namespace {

// One of the elements around a point, along one axis or along several.
struct Corner {
  int64_t offset = 0;
  float share = 1;
  bool is_inside = true;

  Corner operator*(const Corner& other) const {
    return {offset + other.offset, share * other.share, is_inside && other.is_inside};
  }
};

std::array<Corner, 2> corners_around(float place, int64_t length, int64_t stride) {
  // Further out, both are outside as well.
  const float near = place > -2 ? std::min(place, 0x1p60F) : -2;
  auto below = static_cast<int64_t>(near);
  below -= near < static_cast<float>(below) ? 1 : 0;
  const float fraction = near - static_cast<float>(below);
  const auto corner = [&](int64_t position, float share) {
    const bool is_inside = position >= 0 && position < length;
    return Corner{is_inside ? position * stride : 0, share, is_inside};
  };
  return {corner(below, 1 - fraction), corner(below + 1, fraction)};
}

template <size_t kAxes>
class InterpolateKernel final : public TiledKernel {
 public:
  using TiledKernel::TiledKernel;

  void run(const Tile& tile) const override { tile.phase == 0 ? copy_lines(tile) : interpolate(tile); }

 private:
  static constexpr size_t kCorners = 1 << kAxes;

  Work divide(const ir::Evaluation& tensors) override {
    constexpr int64_t kTileElements = 16384;
    tensors_ = tensors;
    ir::Extents channels_last{0};
    for (size_t axis = 0; axis < kAxes; ++axis) channels_last.push_back(2 + axis);
    channels_last.push_back(1);
    images_ = tensors.inputs[0].transposed(channels_last);
    strides_ = ir::row_major_strides(images_.shape);
    lines_ = {images_.shape[1], ceil_div(kTileElements, std::max<int64_t>(strides_[1], 1))};
    grid_ = Grid::for_streaming(tensors.output().shape, /*keep_rows_whole=*/true);
    return {.tiles = {images_.shape[0] * lines_.count(), grid_.count()},
            .scratch_floats = (1 + grid_.rows.piece) * row_floats(),
            .workspace_floats = images_.count() + kFloat4Lanes};
  }

  void copy_lines(const Tile& tile) const {
    const Range lines = lines_[tile.index % lines_.count()];
    const auto part = [&](const ir::TensorView& all) {
      return all.at({tile.index / lines_.count()}).narrowed(0, lines.begin, lines.size);
    };
    ir::copy_elements(part(images_),
                      part(ir::TensorView::dense(images_.type, images_.shape, tile.workspace)));
  }

  void interpolate(const Tile& tile) const {
    const Grid::Cell cell = grid_[tile.index];
    const Matrix weights = matrix_at(tensors_.inputs[2], cell);
    const ir::TensorView points = tensors_.inputs[1].at({cell.batch[0], cell.rows.begin});
    const int64_t point_stride = tensors_.inputs[1].strides[1];
    const int64_t groups = points.shape[0];
    const int64_t members = cell.columns.size / groups;
    const float* image = tile.workspace + cell.batch[0] * strides_[0];
    const float* zeros = tile.scratch;
    float* results = std::fill_n(tile.scratch, row_floats(), 0);

    for (int64_t row = 0; row < cell.rows.size; ++row) {
      for (int64_t group = 0; group < groups; ++group) {
        const float* point =
            reinterpret_cast<float*>(points.data) + row * point_stride + group * points.strides[0];
        float weight = weights.floats()[row * weights.row_stride + group * weights.column_stride];
        std::array<std::array<Corner, 2>, kAxes> sides;
#pragma GCC unroll 4
        for (size_t axis = 0; axis < kAxes; ++axis) {
          const float place = point[static_cast<int64_t>(axis) * points.strides[1]];
          if (std::isnan(place)) weight = place;
          sides[axis] = corners_around(place, images_.shape[1 + axis], strides_[1 + axis]);
        }
        std::array<const float*, kCorners> rows{};
        std::array<float, kCorners> shares{};
#pragma GCC unroll 8
        for (size_t i = 0; i < kCorners; ++i) {
          Corner corner{group * members, weight};
#pragma GCC unroll 4
          for (size_t axis = 0; axis < kAxes; ++axis) corner = corner * sides[axis][i >> axis & 1];
          rows[i] = corner.is_inside ? image + corner.offset : zeros;
          shares[i] = corner.share;
        }
        blend(rows, shares, members, results + row * row_floats() + group * members);
      }
    }
    simd().store(results, row_floats(), cell.rows.size, cell.columns.size,
                 matrix_at(tensors_.output(), cell));
  }

  static void blend(const std::array<const float*, kCorners>& rows, const std::array<float, kCorners>& shares,
                    int64_t channels, float* to) {
    for (int64_t channel = 0; channel < channels; channel += kFloat4Lanes) {
      Float4 sum{};
#pragma GCC unroll 8
      for (size_t i = 0; i < kCorners; ++i) {
        Float4 values;
        std::memcpy(&values, rows[i] + channel, sizeof values);
        sum += values * shares[i];
      }
      std::memcpy(to + channel, &sum, sizeof sum);
    }
  }

  // A group's last vector may read and write past its end.
  int64_t row_floats() const { return padded(images_.shape.back() + kFloat4Lanes - 1); }

  ir::Evaluation tensors_;
  ir::TensorView images_;  // As [n, spatial..., c].
  ir::Extents strides_;    // Of their copy.
  Partition lines_;        // Of the first spatial axis.
  Grid grid_;
};

}  // namespace

KernelPointer make_interpolate(const KernelContext& context) {
  if (!context.step.op.as<ir::Interpolate>()) return nullptr;
  const ir::Type& images = context.plan.values[context.step.inputs.front()].type;
  if (images.element != ElementType::kFloat32) return nullptr;
  switch (images.rank() - 2) {
    case 1: return std::make_unique<InterpolateKernel<1>>(context);
    case 2: return std::make_unique<InterpolateKernel<2>>(context);
    case 3: return std::make_unique<InterpolateKernel<3>>(context);
    default: return nullptr;
  }
}

}  // namespace tilefuse::cpu
