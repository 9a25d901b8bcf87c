#include "ir/ops/interpolate.h"

#include <cmath>

#include "support/error.h"

namespace tilefuse::ir {
namespace {

// `index` has the image, the channel, and a corner along each axis before those that are still to
// interpolate.
double value_at(const TensorView& images, const Row& point, Extents index) {
  const size_t axis = index.size();
  if (axis == images.rank()) return images.get(index).as_real();
  const double place = point.get(static_cast<int64_t>(axis) - 2).as_real();
  index.push_back(0);
  double sum = 0;
  for (const double corner : {std::floor(place), std::floor(place) + 1}) {
    if (corner < 0 || corner >= static_cast<double>(images.shape[axis])) continue;
    index.back() = static_cast<int64_t>(corner);
    sum += (1 - std::abs(place - corner)) * value_at(images, point, index);
  }
  return sum;
}

}  // namespace

Types Interpolate::infer(Inference& inference) {
  const Type& images = inference.inputs(3)[0];
  const Type& points = inference.inputs()[1];
  const Type& weights = inference.inputs()[2];
  const std::string complaint =
      fmt::format("{}, {} and {} are not images, points and weights", images, points, weights);
  if (images.rank() < 3 || points.rank() != 4 || weights.rank() != 3 || !is_float(images.element) ||
      points.element != images.element || weights.element != images.element) {
    fail(ErrorKind::kInvalidModel, "{}", complaint);
  }
  inference.require_equal(points.shape[0], images.shape[0], complaint);
  inference.require_equal(points.shape[3], std::ssize(images.shape) - 2, complaint);
  for (size_t axis = 0; axis < weights.rank(); ++axis)
    inference.require_equal(weights.shape[axis], points.shape[axis], complaint);
  const Size& channels = images.shape[1];
  const Size& groups = points.shape[2];
  inference.require_equal(floor_div(channels, max(groups, 1)) * groups, channels,
                          "its groups of points do not divide the channels");
  return {{images.element, {images.shape[0], points.shape[1], channels}}};
}

void Interpolate::evaluate(const Evaluation& evaluation) {
  const TensorView& images = evaluation.inputs[0];
  const TensorView& points = evaluation.inputs[1];
  for_each_index(evaluation.output().shape, [&](const Extents& index) {
    const Extents which{index[0], index[1], index[2] / (images.shape[1] / points.shape[2])};
    const Row point(points, which);
    bool has_nan = false;
    for (int64_t axis = 0; axis < points.shape.back(); ++axis)
      has_nan |= std::isnan(point.get(axis).as_real());
    const double value = has_nan ? NAN : value_at(images, point, {index[0], index[2]});
    evaluation.output().set(index, Scalar::real(value * evaluation.inputs[2].get(which).as_real()));
  });
}

}  // namespace tilefuse::ir
