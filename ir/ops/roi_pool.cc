#include "ir/ops/roi_pool.h"

#include <algorithm>
#include <cmath>

#include "ir/ops/indexing.h"
#include "support/error.h"

namespace tilefuse::ir {
namespace {

struct Bin {
  int64_t begin;
  int64_t end;
};

// The `count` bins between two edges of a box, cut to an axis of `length`. They are found in float32, as in
// other runtimes, since the least excess over a whole number adds an element to a bin.
std::vector<Bin> bins_of(double from, double to, double scale, int64_t count, int64_t length) {
  const float first = std::round(static_cast<float>(from * scale));
  const float extent = std::round(static_cast<float>(to * scale)) - first + 1;
  if (!std::isfinite(extent)) fail(ErrorKind::kInvalidArgument, "a box cannot go from {} to {}", from, to);
  const float width = std::max(extent, 1.0F) / static_cast<float>(count);
  const auto inside = [&](double offset) {
    return static_cast<int64_t>(std::clamp(first + offset, 0.0, static_cast<double>(length)));
  };
  std::vector<Bin> bins;
  for (int64_t i = 0; i < count; ++i) {
    bins.push_back({inside(std::floor(static_cast<float>(i) * width)),
                    inside(std::ceil(static_cast<float>(i + 1) * width))});
  }
  return bins;
}

double largest_in(const double* plane, int64_t width, const Bin& down, const Bin& across) {
  if (down.begin == down.end || across.begin == across.end) return 0;
  double largest = -INFINITY;
  bool has_nan = false;
  for (int64_t y = down.begin; y < down.end; ++y) {
    for (const double x : std::span(plane + y * width + across.begin, plane + y * width + across.end)) {
      largest = std::max(largest, x);
      has_nan |= std::isnan(x);
    }
  }
  return has_nan ? NAN : largest;
}

}  // namespace

Types RoiPool::infer(Inference& inference) const {
  const Type& images = inference.inputs(2)[0];
  const Type& boxes = inference.inputs()[1];
  if (images.rank() != 4 || boxes.rank() != 2 || !is_float(images.element) || !is_float(boxes.element))
    fail(ErrorKind::kInvalidModel, "{} and {} are not images and boxes", images, boxes);
  if (rows < 1 || columns < 1)
    fail(ErrorKind::kInvalidModel, "a box cannot have {} x {} bins", rows, columns);
  inference.require_equal(boxes.shape[1], 5, "a box needs an index and four coordinates");
  return {{images.element, {boxes.shape[0], images.shape[1], rows, columns}}};
}

void RoiPool::evaluate(const Evaluation& evaluation) const {
  const TensorView& output = evaluation.output();
  if (output.count() == 0) return;
  const Tensor images = Tensor{evaluation.inputs[0]}.cast(ElementType::kFloat64);
  const int64_t width = images.shape[3];
  for (int64_t box = 0; box < output.shape[0]; ++box) {
    const Row numbers(evaluation.inputs[1], {box});
    const int64_t image = resolve_index(numbers.get(0), images.shape[0]);
    const auto bins = [&](int64_t edge, int64_t count, int64_t length) {
      return bins_of(numbers.get(edge).as_real(), numbers.get(edge + 2).as_real(), scale, count, length);
    };
    const std::vector<Bin> across = bins(1, columns, width);
    const std::vector<Bin> down = bins(2, rows, images.shape[2]);
    const TensorView maxima = output.at({box});
    for_each_index(maxima.shape.first(2), [&](const Extents& line) {
      const double* plane = reinterpret_cast<const double*>(images.data) + images.offset_of({image, line[0]});
      const Row results(maxima, line);
      for (int64_t column = 0; column < columns; ++column)
        results.set(column, Scalar::real(largest_in(plane, width, down[line[1]], across[column])));
    });
  }
}

}  // namespace tilefuse::ir
