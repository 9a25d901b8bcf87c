// The steps of a detector that work on boxes.
#include <cmath>
#include <ranges>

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

struct Box {
  float top, left, bottom, right, area;
};

// The boxes that have been kept, sorted into strips by their left edges. A box is compared only with the
// strips that it can meet. That matters most where a detector has moved its classes apart, to suppress them
// all in one call.
class KeptBoxes {
 public:
  static int64_t floats_for(int64_t boxes) { return 5 * boxes + 4 * (most_strips(boxes) + 1); }

  // With room for all these. A negative threshold also suppresses boxes that do not meet, so it gets one
  // strip.
  KeptBoxes(const auto& boxes, float most_overlap, float* scratch)
      : most_overlap_(most_overlap), capacity_(std::ssize(boxes)) {
    double last = -first_;
    for (const Box& box : boxes | std::views::filter(can_meet)) {
      first_ = std::min<double>(first_, box.left);
      last = std::max<double>(last, box.left);
      widest_ = std::max(widest_, double{box.right} - box.left);
    }
    const int64_t count = most_overlap >= 0 && last > first_ ? most_strips(capacity_) : 1;
    density_ = count > 1 ? static_cast<double>(count) / (last - first_) : 0;
    strips_ = std::span(reinterpret_cast<Range*>(scratch), count);
    columns_ = scratch + 4 * count;
    std::ranges::fill(strips_, Range{});
    for (const Box& box : boxes) ++strip_at(box.left)->size;
    for (int64_t begin = 0; Range& strip : strips_) strip = {std::exchange(begin, begin + strip.size), 0};
  }

  void add(const Box& box) {
    Range& strip = *strip_at(box.left);
    float* place = columns_ + strip.begin + strip.size++;
    for (const float number : {box.top, box.left, box.bottom, box.right, box.area})
      *std::exchange(place, place + capacity_) = number;
  }

  bool suppress(const Box& box) const {
    if (!can_meet(box)) return most_overlap_ < 0 && suppresses(strips_.front(), box);
    return std::any_of(strip_at(box.left - 1.001 * widest_), strip_at(box.right) + 1,
                       [&](const Range& strip) { return suppresses(strip, box); });
  }

 private:
  static int64_t most_strips(int64_t boxes) { return boxes / 128 + 1; }
  // With any other box, the IoU is 0 or NaN.
  static bool can_meet(const Box& box) { return std::isfinite(box.area); }

  Range* strip_at(double x) const {
    const double position = (x - first_) * density_;
    return &strips_[position > 0
                        ? static_cast<size_t>(std::min(position, static_cast<double>(strips_.size() - 1)))
                        : 0];
  }

  bool suppresses(const Range& strip, const Box box) const {
    constexpr int64_t kBatch = 32;
    const float* top = columns_;
    const float* left = top + capacity_;
    const float* bottom = left + capacity_;
    const float* right = bottom + capacity_;
    const float* area = right + capacity_;
    const float most = most_overlap_;
    // Of values, where std::min's references would keep the loop from being vectorized.
    const auto shared_length = [](float low, float high, float other_low, float other_high) {
      const float length = (other_high < high ? other_high : high) - (low < other_low ? other_low : low);
      return length < 0 ? 0 : length;
    };
    for (int64_t first = strip.begin, end = first + strip.size; first < end; first += kBatch) {
      const int64_t last = std::min(first + kBatch, end);
      int32_t hits = 0;
#pragma omp simd reduction(| : hits)
      for (int64_t i = first; i < last; ++i) {
        const float shared = shared_length(box.top, box.bottom, top[i], bottom[i]) *
                             shared_length(box.left, box.right, left[i], right[i]);
        const int32_t meets = shared > 0 ? 1 : 0;
        hits |=
            (meets & (shared / (box.area + area[i] - shared) > most ? 1 : 0)) | (~meets & (most < 0 ? 1 : 0));
      }
      if (hits != 0) return true;
    }
    return false;
  }

  float most_overlap_;
  int64_t capacity_;
  double first_ = INFINITY;
  double widest_ = 0;
  double density_ = 0;  // Strips for each unit of length.
  std::span<Range> strips_;
  float* columns_ = nullptr;
};

// A tile is one class of one image.
class SuppressKernel final : public TiledKernel {
 public:
  using TiledKernel::TiledKernel;

  void run(const Tile& tile) const override {
    const ir::TensorView& output = tensors_.output();
    const ir::Extents index = ir::index_at(output.shape.first(2), tile.index);
    auto* chosen = reinterpret_cast<int64_t*>(output.data) + output.offset_of(index);
    const std::span<const Candidate> candidates =
        best_first(index, reinterpret_cast<Candidate*>(tile.scratch));
    const ir::TensorView& boxes = tensors_.inputs[Op::kBoxes];
    const auto box_of = [&, first = floats_at(boxes, {index[0]})](const Candidate& candidate) {
      return box_at(first + candidate.position * boxes.strides[1], boxes.strides[2]);
    };
    KeptBoxes kept(candidates | std::views::transform(box_of),
                   *floats_at(tensors_.inputs[Op::kMostOverlap], {}), tile.scratch + kept_offset_);
    int64_t count = 0;
    for (const Candidate& candidate : candidates) {
      const Box box = box_of(candidate);
      if (kept.suppress(box)) continue;
      kept.add(box);
      chosen[count * output.strides.back()] = candidate.position;
      if (++count == output.shape.back()) break;
    }
    for (; count < output.shape.back(); ++count) chosen[count * output.strides.back()] = -1;
  }

 private:
  using Op = ir::SuppressBoxes;

  struct Candidate {
    float score;
    int64_t position;
  };

  static Box box_at(const float* corners, int64_t stride) {
    const auto [top, bottom] = std::minmax(corners[0], corners[2 * stride]);
    const auto [left, right] = std::minmax(corners[stride], corners[3 * stride]);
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
    kept_offset_ = scratch.take(KeptBoxes::floats_for(boxes));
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
    const int64_t channels = images.shape[1];
    const auto area = static_cast<double>(down.samples * across.samples);
    const Partition rows{op_.rows * op_.columns, kBins};
    for (int64_t index = 0; index < rows.count(); ++index) {
      const auto [first, count] = rows[index];
      for (int64_t bin = 0; bin < count; ++bin) {
        Bin own{image, tile.scratch + bin * padded(channels)};
        down.for_each_tap((first + bin) / op_.columns, [&](const Sampling::Tap& y) {
          across.for_each_tap((first + bin) % op_.columns, [&](const Sampling::Tap& x) {
            if (own.count == kTaps) add_taps(own);
            own.weights[own.count] = static_cast<float>(y.weight * x.weight / area);
            own.taps[own.count] = {own.count, y.position * images.strides[2] + x.position * images.strides[3],
                                   1};
            ++own.count;
          });
        });
        add_taps(own);
      }
      Matrix bins =
          Matrix::of_floats(floats_at(output, {tile.index}) + first * output.strides[3], output.strides[3]);
      bins.column_stride = output.strides[1];
      simd().store(tile.scratch, padded(channels), count, channels, bins);
    }
  }

 private:
  using Sampling = ir::RoiAlign::Sampling;
  static constexpr int64_t kBins = 16;
  static constexpr int64_t kTaps = 32;

  // A bin's sum is a product of one row of weights with some pixels.
  struct Bin {
    Bin(const float* image, float* sums) : image(image), sums(sums) {}

    const float* image;
    float* sums;
    bool has_sums = false;
    int64_t count = 0;
    std::array<float, kTaps> weights;
    std::array<Segment, kTaps> taps;
  };

  void add_taps(Bin& bin) const {
    constexpr int64_t kColumns = GatheredProduct::kMostPanels * kPanel;
    constexpr std::array<int64_t, 1> kOneRow{};
    const ir::TensorView& images = tensors_.inputs[0];
    const int64_t channels = images.shape[1];
    const int64_t in_panels = images.strides[1] == 1 ? channels / kPanel * kPanel : 0;
    const std::span taps(bin.taps.data(), bin.count);
    for (int64_t column = 0; column < in_panels; column += kColumns) {
      simd().floats.multiply_gathered({bin.weights.data(), kOneRow, taps,
                                       std::min(kColumns, in_panels - column) / kPanel, bin.image + column,
                                       kPanel, bin.sums + column, 0, bin.has_sums, bin.image, 0});
    }
    for (int64_t channel = in_panels; channel < channels; ++channel) {
      float sum = bin.has_sums ? bin.sums[channel] : 0;
      for (const Segment& tap : taps)
        sum += bin.weights[tap.a_offset] * bin.image[tap.b_offset + channel * images.strides[1]];
      bin.sums[channel] = sum;
    }
    bin.has_sums = true;
    bin.count = 0;
  }

  Work divide(const ir::Evaluation& tensors) override {
    tensors_ = tensors;
    return {.tiles = {tensors.output().shape[0]},
            .scratch_floats = kBins * padded(tensors.output().shape[1])};
  }

  const ir::RoiAlign& op_;
  ir::Evaluation tensors_;
};

}  // namespace

KernelPointer make_roi_align(const KernelContext& context) {
  const auto* op = context.step.op.as<ir::RoiAlign>();
  if (!op || op->takes_max ||
      context.plan.values[context.step.inputs[0]].type.element != ElementType::kFloat32 ||
      !std::ranges::is_sorted(context.step.destinations[0].axis_order))
    return nullptr;
  return std::make_unique<RoiAlignKernel>(context, *op);
}

KernelPointer make_suppress_boxes(const KernelContext& context) {
  return context.step.op.as<ir::SuppressBoxes>() ? std::make_unique<SuppressKernel>(context) : nullptr;
}

}  // namespace tilefuse::cpu
