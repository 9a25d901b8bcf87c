#include "ir/ops/roi_align.h"

#include <algorithm>
#include <cmath>

#include "ir/ops/indexing.h"
#include "support/error.h"

namespace tilefuse::ir {
namespace {

// Along one side of a bin. It keeps a wild box from taking for ever.
constexpr int64_t kMostSamples = 1 << 14;

// One side of a bin. Bilinear weights are products of those of its two sides.
struct Side {
  struct Tap {
    int64_t position;
    double weight;
  };

  std::vector<Tap> taps;
  int64_t samples = 0;
};

// For each of the `count` bins between two edges of a box, along an axis of `length`.
std::vector<Side> sides_of(const RoiAlign& op, double from, double to, int64_t count, int64_t length) {
  const double start = from * op.scale - (op.half_pixel ? 0.5 : 0);
  // In float32, as in other runtimes, since the least excess over a whole number would add a sample.
  const float extent = static_cast<float>(to * op.scale) - static_cast<float>(from * op.scale);
  const double bin = (op.half_pixel ? extent : std::max(extent, 1.0F)) / static_cast<float>(count);
  const double samples = op.samples > 0 ? static_cast<double>(op.samples) : std::max(std::ceil(bin), 0.0);
  if (!std::isfinite(bin) || samples > kMostSamples)
    fail(ErrorKind::kInvalidArgument, "a box from {} to {} is too large: a bin may have {} samples a side",
         from, to, kMostSamples);

  const auto last = static_cast<double>(length - 1);
  std::vector<Side> sides(count, {.samples = std::llround(samples)});
  for (double bins_before = 0; Side& side : sides) {
    bool leaves_image = false;
    for (int64_t sample = 0; sample < side.samples; ++sample) {
      const double center = start + (bins_before + (static_cast<double>(sample) + 0.5) / samples) * bin;
      if (center < -1 || center > last + 1) {
        leaves_image = true;
        continue;
      }
      const double inside = std::clamp(center, 0.0, last);
      const auto below = static_cast<int64_t>(inside);
      const double fraction = inside - std::floor(inside);
      side.taps.push_back({below, 1 - fraction});
      side.taps.push_back({std::min(below + 1, length - 1), fraction});
    }
    // Such samples are 0, which may be the maximum.
    if (leaves_image) side.taps.push_back({0, 0});
    ++bins_before;
  }
  return sides;
}

double pool_bin(const RoiAlign& op, const double* plane, int64_t width, const Side& down,
                const Side& across) {
  if (down.samples == 0 || across.samples == 0) return 0;
  double total = op.takes_max ? -INFINITY : 0;
  for (const Side::Tap& y : down.taps) {
    for (const Side::Tap& x : across.taps) {
      const double term = y.weight * x.weight * plane[y.position * width + x.position];
      total = op.takes_max ? std::max(total, term) : total + term;
    }
  }
  return op.takes_max ? total : total / static_cast<double>(down.samples * across.samples);
}

}  // namespace

Types RoiAlign::infer(Inference& inference) const {
  const Type& images = inference.inputs(3)[0];
  const Type& boxes = inference.inputs()[1];
  const Type& owners = inference.inputs()[2];
  if (images.rank() != 4 || boxes.rank() != 2 || owners.rank() != 1 || !is_float(images.element) ||
      !is_float(boxes.element) || !is_integer(owners.element)) {
    fail(ErrorKind::kInvalidModel, "{}, {} and {} are not images, boxes and indices", images, boxes, owners);
  }
  if (rows < 1 || columns < 1 || samples < 0 || samples > kMostSamples)
    fail(ErrorKind::kInvalidModel, "a box cannot have {} x {} bins of {} samples; the most is {}", rows,
         columns, samples, kMostSamples);
  inference.require_equal(boxes.shape[1], 4, "a box needs four coordinates");
  inference.require_equal(boxes.shape[0], owners.shape[0], "each box needs one index");
  inference.require_at_most(min(boxes.shape[0], 1), min(images.shape[2], images.shape[3]),
                            "the images are empty");
  return {{images.element, {boxes.shape[0], images.shape[1], rows, columns}}};
}

void RoiAlign::evaluate(const Evaluation& evaluation) const {
  const TensorView& output = evaluation.output();
  if (output.count() == 0) return;
  const Tensor images = Tensor{evaluation.inputs[0]}.cast(ElementType::kFloat64);
  const int64_t width = images.shape[3];
  for (int64_t box = 0; box < output.shape[0]; ++box) {
    const auto edge = [&](int64_t which) { return evaluation.inputs[1].get({box, which}).as_real(); };
    const std::vector<Side> across = sides_of(*this, edge(0), edge(2), columns, width);
    const std::vector<Side> down = sides_of(*this, edge(1), edge(3), rows, images.shape[2]);
    const int64_t image = resolve_index(evaluation.inputs[2].get({box}), images.shape[0]);
    const TensorView bins = output.at({box});
    for_each_index(bins.shape, [&](const Extents& bin) {
      const double* plane = reinterpret_cast<const double*>(images.data) + images.offset_of({image, bin[0]});
      bins.set(bin, Scalar::real(pool_bin(*this, plane, width, down[bin[1]], across[bin[2]])));
    });
  }
}

}  // namespace tilefuse::ir
