#include "calibration/rounding.h"

#include <cmath>
#include <numeric>
#include <ranges>

#include "calibration/error_feedback.h"
#include "support/parallel.h"

namespace tilefuse::calibration {
namespace {

using passes::QuantizedWeight;
using passes::QuantizedWeights;
using passes::WeightFormat;

constexpr float kInverseRotation = 1.0F / ir::kRotationBlock;

Matrix columns_of(const Matrix& matrix, Range columns) {
  return Matrix::copy_of(matrix.tensor().narrowed(1, columns.begin, columns.size));
}

// Of those that are not zero, of which there must be some.
double median_of(std::span<const double> values) {
  std::vector<double> copy(values.begin(), values.end());
  std::erase(copy, 0);
  const auto middle = copy.begin() + std::ssize(copy) / 2;
  std::ranges::nth_element(copy, middle);
  return *middle;
}

// The sum of squares of each row. A column that is far larger than most counts as less, or the scales would
// serve it at the cost of all the others.
std::vector<double> row_powers(const Matrix& weights) {
  constexpr double kMostOverMedian = 16;
  std::vector<double> columns(weights.columns());
  for (int64_t k = 0; k < weights.rows(); ++k) {
    for (const auto [sum, value] : std::views::zip(columns, weights[k])) sum += double{value} * value;
  }
  const double limit = kMostOverMedian * median_of(columns);
  for (double& column : columns) column = column > limit ? limit / column : 1;
  std::vector<double> powers(weights.rows());
  parallel_for(weights.rows(), [&](int64_t k) {
    for (const auto [share, value] : std::views::zip(columns, weights[k])) powers[k] += share * value * value;
  });
  return powers;
}

// The layer's inputs are multiplied by a scale for each channel, and rotated. Its weights get the inverse.
class Basis {
 public:
  // The error that a block's rounding causes goes with the size of its weights times that of its inputs.
  // Without feedback, that is least with powers of 1/4 and -1/4 of their mean squares. Ideal feedback would
  // want 1/2 and 0. What lies between does best.
  //
  // Without a Gram matrix, a row of small weights may meet large inputs, and a rotation would bring it the
  // errors of its neighbours. So all rows are made equal. Each then errs by the same share, whatever the
  // inputs' sizes.
  Basis(const Matrix& weights, const std::optional<Matrix>& gram) : scales_(1, weights.rows()) {
    constexpr double kLeastOverMedian = 1e-4;
    constexpr double kMostOverMedian = 64;
    std::vector<double> wanted = row_powers(weights);
    for (int64_t k = 0; k < weights.rows(); ++k)
      wanted[k] = gram ? std::cbrt(wanted[k] / std::sqrt((*gram)[k][k])) : std::sqrt(wanted[k]);
    const double median = median_of(wanted);
    for (double& scale : wanted) scale = std::clamp(scale / median, kLeastOverMedian, kMostOverMedian);
    // No scale exceeds 1, so that no activation overflows its type.
    std::ranges::transform(wanted, scales_[0].begin(), [largest = std::ranges::max(wanted)](double scale) {
      return static_cast<float>(scale / largest);
    });
  }

  ir::Tensor input_scales() const { return {scales_.tensor().at({0}), scales_.tensor().owner}; }

  // These change a matrix with a row for each channel.
  void change_inputs(const Matrix& rows) const {
    scale_rows(rows, false);
    passes::rotate_columns(rows.tensor(), kInverseRotation);
  }
  void change_weights(const Matrix& rows) const {
    scale_rows(rows, true);
    passes::rotate_columns(rows.tensor(), 1);
  }
  void restore_weights(const Matrix& rows) const {
    passes::rotate_columns(rows.tensor(), kInverseRotation);
    scale_rows(rows, false);
  }

 private:
  void scale_rows(const Matrix& rows, bool divides) const {
    parallel_for(rows.rows(),
                 [&](int64_t k) { scale(rows[k], divides ? 1 / scales_[0][k] : scales_[0][k]); });
  }

  Matrix scales_;
};

Matrix in_order_of(std::span<const Range> blocks, const Matrix& rows) {
  int64_t count = 0;
  for (const Range block : blocks) count += block.size;
  Matrix ordered(count, rows.columns());
  for (auto next = ordered.elements().begin(); const Range block : blocks)
    next = std::copy_n(rows[block.begin].begin(), block.size * rows.columns(), next);
  return ordered;
}

// The blocks with the largest inputs come last. So they are rounded first, while the most rows are left to
// make up for them. There is no metric if the Gram matrix cannot be factorized.
std::vector<Metric> metrics_of(const Matrix& given, const Basis& basis, int64_t block_size) {
  Matrix gram = Matrix::copy_of(given.tensor());
  basis.change_inputs(gram);
  gram = gram.transposed();
  basis.change_inputs(gram);

  std::vector<std::pair<double, int64_t>> powers;
  for (int64_t k = 0; k < gram.rows(); ++k) {
    if (k % block_size == 0) powers.emplace_back(0, k);
    powers.back().first += gram[k][k];
  }
  std::ranges::sort(powers);
  Metric metric;
  for (const int64_t k : std::views::values(powers))
    metric.blocks.push_back({k, std::min(block_size, gram.rows() - k)});
  metric.upper = in_order_of(metric.blocks, in_order_of(metric.blocks, gram).transposed());
  return factorize(metric.upper) ? std::vector{metric} : std::vector<Metric>();
}

// For channels that are alike and independent in the new basis.
std::vector<Metric> plain_metrics(int64_t depth, int64_t block_size) {
  std::vector<Metric> metrics;
  Matrix identity;
  for (int64_t first = 0; first < depth; first += block_size) {
    const int64_t size = std::min(block_size, depth - first);
    if (first == 0 || size < block_size) identity = Matrix(size, size);
    for (int64_t k = 0; k < size; ++k) identity[k][k] = 1;
    metrics.push_back({{{first, size}}, identity});
  }
  return metrics;
}

// The share of the channels' correlations that so few rows would show by chance, as Ledoit and Wolf estimate
// it.
double share_of_chance(const Statistics& statistics) {
  const Matrix& gram = statistics.gram;
  std::vector<double> reciprocals;
  for (int64_t k = 0; k < gram.rows(); ++k) reciprocals.push_back(gram[k][k] > 0 ? 1.0 / gram[k][k] : 0);
  double squares = 0;
  for (int64_t k = 0; k < gram.rows(); ++k) {
    for (int64_t j = 0; j < k; ++j)
      squares += double{gram[k][j]} * gram[k][j] * reciprocals[k] * reciprocals[j];
  }
  const auto live = static_cast<double>(gram.rows() - std::ranges::count(reciprocals, 0));
  const double by_chance = live * (live - 1) / 2 / static_cast<double>(statistics.rows);
  return squares > by_chance ? by_chance / squares : 1;
}

// Few rows make channels look more alike than they are, so the diagonal is raised the more. It also has a
// floor, so that a channel that never fired still counts.
Matrix damped_gram(const Statistics& statistics) {
  const Matrix gram = Matrix::copy_of(statistics.gram.tensor());
  const auto depth = static_cast<double>(gram.rows());
  const double scarcity = depth / static_cast<double>(statistics.rows);
  const double damping = 0.015 + 0.1 * scarcity + scarcity * scarcity;
  std::vector<double> diagonal;
  for (int64_t k = 0; k < gram.rows(); ++k) diagonal.push_back(gram[k][k]);
  scale(gram.elements(), static_cast<float>(1 - share_of_chance(statistics)));
  const double floor =
      std::max(1e-2 * median_of(diagonal), 1e-5 * std::reduce(diagonal.begin(), diagonal.end()) / depth);
  for (int64_t k = 0; k < gram.rows(); ++k)
    gram[k][k] = static_cast<float>((diagonal[k] + floor) * (1 + damping));
  return gram;
}

// The z that takes the drift out of the layer's result. The part that the two halves of the samples do not
// share is noise, so it is shrunk as by Wiener's filter.
Matrix offsets_for(const std::array<Matrix, 2>& drift, const Basis& basis, const Metric& metric) {
  std::array<Matrix, 2> halves;
  for (const auto [half, given] : std::views::zip(halves, drift)) {
    half = Matrix::copy_of(given.tensor());
    basis.change_inputs(half);
    half = in_order_of(metric.blocks, half);
    solve_transposed(metric.upper, half);
  }
  const double shared = 4 * dot(halves[0].elements(), halves[1].elements());
  add_scaled(halves[0].elements(), 1, halves[1].elements());
  scale(halves[0].elements(),
        shared > 0 ? static_cast<float>(shared / squared_norm(halves[0].elements())) : 0);
  return halves[0];
}

class LayerRounder {
 public:
  LayerRounder(const Matrix& weights, const WeightFormat& format, const std::optional<Statistics>& statistics,
               Multiplier& multiplier)
      : weights_(weights),
        format_(format),
        multiplier_(multiplier),
        gram_(statistics ? std::optional(damped_gram(*statistics)) : std::nullopt),
        basis_(weights, gram_),
        metrics_(gram_ ? metrics_of(*gram_, basis_, format.block_size)
                       : plain_metrics(weights.rows(), format.block_size)) {
    if (statistics && statistics->drift && !metrics_.empty())
      offsets_ = offsets_for(*statistics->drift, basis_, metrics_.front());
  }

  // Nothing, if rounding to the nearest code would lose less.
  std::optional<QuantizedWeights> round(const passes::Layer& layer) {
    if (metrics_.empty()) return std::nullopt;
    QuantizedWeights all;
    std::vector<double> losses(weights_.columns());
    for (int64_t column = 0; const passes::Weight& weight : layer.weights) {
      const Range columns{std::exchange(column, column + weight.values().shape[1]), weight.values().shape[1]};
      all.push_back(round(columns, std::span(losses).subspan(columns.begin, columns.size)));
    }
    return is_nearest_better(losses) ? std::nullopt : std::optional(std::move(all));
  }

 private:
  // Of these columns, as the metrics have it. Without a Gram matrix, it changes them.
  double loss_of(const Matrix& columns) {
    if (gram_) return dot(columns.elements(), multiplier_.product(*gram_, columns).elements());
    basis_.change_weights(columns);
    return squared_norm(columns.elements());
  }

  QuantizedWeight round(Range columns, std::span<double> losses) {
    constexpr float kHeadroom = 2;  // Feedback can make a value larger.
    const Matrix exact = columns_of(weights_, columns);
    const Matrix values = Matrix::copy_of(exact.tensor());
    basis_.change_weights(values);
    const auto [least, most] = std::ranges::minmax(values.elements());
    QuantizedWeight result =
        QuantizedWeight::allocate(values.tensor().shape, format_, kHeadroom * std::max(-least, most));
    result.is_rotated = true;
    result.input_scales = basis_.input_scales();
    const std::optional<Matrix> offsets =
        offsets_ ? std::optional(columns_of(*offsets_, columns)) : std::nullopt;
    for (const Metric& metric : metrics_)
      round_with_feedback(metric, offsets, format_, values, result, losses);

    const auto relative = [](double part, double whole) { return whole > 0 ? std::sqrt(part / whole) : 0; };
    basis_.restore_weights(values);
    add_scaled(values.elements(), -1, exact.elements());
    result.relative_error = relative(squared_norm(values.elements()), squared_norm(exact.elements()));
    if (gram_) result.output_error = relative(std::reduce(losses.begin(), losses.end()), loss_of(exact));
    return result;
  }

  // Judged by some of the columns.
  bool is_nearest_better(std::span<const double> losses) {
    constexpr int64_t kColumns = 64;
    ir::TensorView some = weights_.tensor();
    some.strides[1] = ceil_div(weights_.columns(), kColumns);
    some.shape[1] = ceil_div(weights_.columns(), some.strides[1]);
    const QuantizedWeight nearest = passes::round_to_nearest(some, format_, false);
    const auto& [codes, scales, zero_point, outer_scale] = nearest.parts;
    const Matrix errors = Matrix::of(nearest.encoding.values({codes, scales, zero_point, outer_scale}));
    add_scaled(errors.elements(), -1, Matrix::copy_of(some).elements());
    const double loss =
        std::ranges::fold_left(losses | std::views::stride(some.strides[1]), 0.0, std::plus());
    const bool is_better = loss < loss_of(errors) && std::isfinite(std::reduce(losses.begin(), losses.end()));
    return !is_better;
  }

  const Matrix& weights_;
  const WeightFormat& format_;
  Multiplier& multiplier_;
  std::optional<Matrix> gram_;  // In the model's basis.
  Basis basis_;
  std::vector<Metric> metrics_;
  std::optional<Matrix> offsets_;
};

// Whether squares and sums of the weights stay well within float32, and no weight can be rounded past its own
// type.
bool has_ordinary_size(const Matrix& weights, ElementType type) {
  const double norm = std::sqrt(squared_norm(weights.elements()));
  return norm > 1e-10 && norm < std::min(1e10, ir::largest_of(type).as_real() / 2);
}

}  // namespace

Matrix joined_weights(const passes::Layer& layer) {
  Matrix joined(layer.depth(), layer.columns());
  for (int64_t column = 0; const passes::Weight& weight : layer.weights) {
    const ir::TensorView values = weight.values();
    ir::copy_elements(values, joined.tensor().narrowed(1, std::exchange(column, column + values.shape[1]),
                                                       values.shape[1]));
  }
  return joined;
}

QuantizedWeights round_calibrated(const passes::Layer& layer, const Matrix& weights,
                                  const WeightFormat& format, const std::optional<Statistics>& statistics,
                                  Multiplier& multiplier) {
  std::optional<QuantizedWeights> calibrated;
  if (has_ordinary_size(weights, layer.weights.front().stored.type))
    calibrated = LayerRounder(weights, format, statistics, multiplier).round(layer);
  return calibrated ? std::move(*calibrated) : passes::round_to_nearest(layer, format);
}

}  // namespace tilefuse::calibration
