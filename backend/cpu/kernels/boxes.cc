// The steps of a detector that work on boxes.
#include <cmath>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/tiling.h"
#include "ir/ops/indexing.h"
#include "ir/ops/roi_align.h"
#include "ir/ops/selection.h"

namespace tilefuse::cpu {
namespace {

const float* floats_at(const ir::TensorView& view, const ir::Extents& index) {
  return reinterpret_cast<const float*>(view.data) + view.offset_of(index);
}

// A tile is one class of one image. The boxes that are kept lie side by side, so that a candidate is compared
// with many at once.
class SuppressKernel final : public TiledKernel {
 public:
  using TiledKernel::TiledKernel;

  void run(const Tile& tile) const override {
    const ir::TensorView& output = tensors_.output();
    const ir::Extents index = ir::index_at(output.shape.first(2), tile.index);
    auto* chosen = reinterpret_cast<int64_t*>(output.data) + output.offset_of(index);
    auto* kept = reinterpret_cast<Group*>(tile.scratch + kept_offset_);
    const float most_overlap = *floats_at(tensors_.inputs[Op::kMostOverlap], {});
    int64_t count = 0;
    for (const Candidate& candidate : best_first(index, reinterpret_cast<Candidate*>(tile.scratch))) {
      const Box box = box_at(index[0], candidate.position);
      bool is_suppressed = false;
      for (int64_t first = 0; first < count && !is_suppressed; first += kGroup)
        is_suppressed = kept[first / kGroup].suppresses(box, std::min(kGroup, count - first), most_overlap);
      if (is_suppressed) continue;
      kept[count / kGroup].set(count % kGroup, box);
      chosen[count * output.strides.back()] = candidate.position;
      if (++count == output.shape.back()) break;
    }
    for (; count < output.shape.back(); ++count) chosen[count * output.strides.back()] = -1;
  }

 private:
  using Op = ir::SuppressBoxes;
  static constexpr int64_t kGroup = 64;

  struct Candidate {
    float score;
    int64_t position;
  };

  struct Box {
    float top, left, bottom, right, area;
  };

  struct Group {
    std::array<float, kGroup> top, left, bottom, right, area;

    void set(int64_t i, const Box& box) {
      std::tie(top[i], left[i], bottom[i], right[i], area[i]) =
          std::tie(box.top, box.left, box.bottom, box.right, box.area);
    }

    bool suppresses(const Box& box, int64_t count, float most_overlap) const {
      // Most pairs of boxes do not meet, and are spared the division.
      std::array<float, kGroup> shared;
      int32_t meets = 0;
      for (int64_t i = 0; i < count; ++i) {
        shared[i] = std::max(std::min(box.bottom, bottom[i]) - std::max(box.top, top[i]), 0.0F) *
                    std::max(std::min(box.right, right[i]) - std::max(box.left, left[i]), 0.0F);
        meets |= shared[i] > 0 ? 1 : 0;
      }
      if (meets == 0 && most_overlap >= 0) return false;
      for (int64_t i = 0; i < count; ++i) {
        if ((shared[i] > 0 ? shared[i] / (box.area + area[i] - shared[i]) : 0) > most_overlap) return true;
      }
      return false;
    }
  };

  Box box_at(int64_t image, int64_t position) const {
    const auto corner = [&](int64_t which) {
      return *floats_at(tensors_.inputs[Op::kBoxes], {image, position, which});
    };
    const std::array corners{corner(0), corner(1), corner(2), corner(3)};
    const auto [top, bottom] = std::minmax(corners[0], corners[2]);
    const auto [left, right] = std::minmax(corners[1], corners[3]);
    return {top, left, bottom, right, (bottom - top) * (right - left)};
  }

  std::span<const Candidate> best_first(const ir::Extents& index, Candidate* candidates) const {
    const ir::TensorView& scores = tensors_.inputs[Op::kScores];
    const float* least =
        tensors_.inputs.size() > Op::kLeastScore ? floats_at(tensors_.inputs[Op::kLeastScore], {}) : nullptr;
    const float* first = floats_at(scores, index);
    Candidate* end = candidates;
    for (int64_t position = 0; position < scores.shape.back(); ++position) {
      const float score = first[position * scores.strides.back()];
      if (!least || score > *least) *end++ = {score, position};
    }
    const auto is_below = [](float a, float b) { return !std::isnan(a) && !(a >= b); };
    std::sort(candidates, end, [&](const Candidate& a, const Candidate& b) {
      return is_below(b.score, a.score) || (!is_below(a.score, b.score) && a.position < b.position);
    });
    return {candidates, end};
  }

  Work divide(const ir::Evaluation& tensors) override {
    tensors_ = tensors;
    const int64_t boxes = tensors.inputs[Op::kScores].shape.back();
    ScratchLayout scratch;
    scratch.take(boxes * int64_t{sizeof(Candidate)} / kFloatBytes);
    kept_offset_ = scratch.take(ceil_div(boxes, kGroup) * int64_t{sizeof(Group)} / kFloatBytes);
    return {.tiles = {tensors.output().shape.first(2).product()}, .scratch_floats = scratch.size()};
  }

  ir::Evaluation tensors_;
  int64_t kept_offset_ = 0;
};

// A tile is one box. A bin is summed for all channels at once, which after a convolution lie side by side.
class RoiAlignKernel final : public TiledKernel {
 public:
  RoiAlignKernel(const KernelContext& context, const ir::RoiAlign& op) : TiledKernel(context), op_(op) {}

  void run(const Tile& tile) const override {
    const ir::TensorView& images = tensors_.inputs[0];
    const ir::TensorView& output = tensors_.output();
    const auto edge = [&](int64_t which) { return tensors_.inputs[1].get({tile.index, which}).as_real(); };
    const Sampling across = op_.sampling(edge(0), edge(2), op_.columns, images.shape[3]);
    const Sampling down = op_.sampling(edge(1), edge(3), op_.rows, images.shape[2]);
    const float* image =
        floats_at(images, {ir::resolve_index(tensors_.inputs[2].get({tile.index}), images.shape[0])});
    const std::span sums(tile.scratch, images.shape[1]);
    for (int64_t row = 0; row < op_.rows; ++row) {
      for (int64_t column = 0; column < op_.columns; ++column) {
        std::ranges::fill(sums, 0.0F);
        down.for_each_tap(row, [&](const Sampling::Tap& y) {
          across.for_each_tap(column, [&](const Sampling::Tap& x) {
            const auto weight =
                static_cast<float>(y.weight * x.weight / static_cast<double>(down.samples * across.samples));
            add(image + y.position * images.strides[2] + x.position * images.strides[3], images.strides[1],
                weight, sums);
          });
        });
        float* bin = reinterpret_cast<float*>(output.data) + output.offset_of({tile.index, 0, row, column});
        for (int64_t channel = 0; channel < std::ssize(sums); ++channel)
          bin[channel * output.strides[1]] = sums[channel];
      }
    }
  }

 private:
  using Sampling = ir::RoiAlign::Sampling;

  static void add(const float* pixel, int64_t stride, float weight, std::span<float> sums) {
    for (int64_t channel = 0; channel < std::ssize(sums); ++channel)
      sums[channel] += weight * pixel[channel * stride];
  }

  Work divide(const ir::Evaluation& tensors) override {
    tensors_ = tensors;
    return {.tiles = {tensors.output().shape[0]}, .scratch_floats = tensors.output().shape[1]};
  }

  const ir::RoiAlign& op_;
  ir::Evaluation tensors_;
};

}  // namespace

KernelPointer make_roi_align(const KernelContext& context) {
  const auto* op = context.step.op.as<ir::RoiAlign>();
  if (!op || op->takes_max ||
      context.plan.values[context.step.inputs[0]].type.element != ElementType::kFloat32)
    return nullptr;
  return std::make_unique<RoiAlignKernel>(context, *op);
}

KernelPointer make_suppress_boxes(const KernelContext& context) {
  return context.step.op.as<ir::SuppressBoxes>() ? std::make_unique<SuppressKernel>(context) : nullptr;
}

}  // namespace tilefuse::cpu
