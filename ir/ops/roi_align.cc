#include "ir/ops/roi_align.h"

#include <algorithm>
#include <cmath>

#include "ir/ops/indexing.h"
#include "support/error.h"

namespace tilefuse::ir {
namespace {

// Along one side of a bin. It keeps a wild box from taking for ever.
constexpr int64_t kMostSamples = 1 << 14;

using Sampling = RoiAlign::Sampling;

double pool_bin(const RoiAlign& op, const double* plane, const Sampling& down, int64_t row,
                const Sampling& across, int64_t column) {
  if (down.samples == 0 || across.samples == 0) return 0;
  double total = op.takes_max ? -INFINITY : 0;
  down.for_each_tap(row, [&](const Sampling::Tap& y) {
    across.for_each_tap(column, [&](const Sampling::Tap& x) {
      const double term = y.weight * x.weight * plane[y.position * across.length + x.position];
      total = op.takes_max ? std::max(total, term) : total + term;
    });
  });
  return op.takes_max ? total : total / static_cast<double>(down.samples * across.samples);
}

}  // namespace

Sampling RoiAlign::sampling(double from, double to, int64_t count, int64_t length) const {
  // In float32, as in other runtimes, since the least excess over a whole number would add a sample.
  const float extent = static_cast<float>(to * scale) - static_cast<float>(from * scale);
  const double bin = (half_pixel ? extent : std::max(extent, 1.0F)) / static_cast<float>(count);
  const double taken = samples > 0 ? static_cast<double>(samples) : std::max(std::ceil(bin), 0.0);
  if (!std::isfinite(bin) || taken > kMostSamples)
    fail(ErrorKind::kInvalidArgument, "a box from {} to {} is too large: a bin may have {} samples a side",
         from, to, kMostSamples);
  return {from * scale - (half_pixel ? 0.5 : 0), bin, std::llround(taken), length};
}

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
  for (int64_t box = 0; box < output.shape[0]; ++box) {
    const auto edge = [&](int64_t which) { return evaluation.inputs[1].get({box, which}).as_real(); };
    const Sampling across = sampling(edge(0), edge(2), columns, images.shape[3]);
    const Sampling down = sampling(edge(1), edge(3), rows, images.shape[2]);
    const int64_t image = resolve_index(evaluation.inputs[2].get({box}), images.shape[0]);
    const TensorView bins = output.at({box});
    for_each_index(bins.shape, [&](const Extents& bin) {
      const double* plane = reinterpret_cast<const double*>(images.data) + images.offset_of({image, bin[0]});
      bins.set(bin, Scalar::real(pool_bin(*this, plane, down, bin[1], across, bin[2])));
    });
  }
}

}  // namespace tilefuse::ir
