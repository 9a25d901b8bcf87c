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

// Raises each value by a share of the usual one, so that a channel that is always zero still counts.
void lift(std::span<double> values) {
  const double mean = std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
  const double floor = std::max(1e-2 * median_of(values), 1e-5 * mean);
  for (double& value : values) value += floor;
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
  Basis(const Matrix& weights, std::span<const double> input_powers) : scales_(1, weights.rows()) {
    constexpr double kWidest = 64;
    std::vector<double> logarithms = row_powers(weights);
    lift(logarithms);
    for (const auto [value, power] : std::views::zip(logarithms, input_powers))
      value = std::log(value) / 3 - std::log(power) / 6;
    const double mean =
        std::reduce(logarithms.begin(), logarithms.end()) / static_cast<double>(weights.rows());
    for (const auto [scale, value] : std::views::zip(scales_[0], logarithms))
      scale = static_cast<float>(std::clamp(std::exp(value - mean), 1 / kWidest, kWidest));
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

// For the rows from `first` on, whose Gram matrix is given in the new basis. The blocks with the largest
// inputs come last. So they are rounded first, while the most rows are left to make up for them.
std::optional<Metric> metric_of(const Matrix& gram, int64_t first, int64_t block_size) {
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
  for (Range& block : metric.blocks) block.begin += first;
  return factorize(metric.upper) ? std::optional(metric) : std::nullopt;
}

// Few rows make channels look more alike than they are, so the diagonal is raised the more.
Matrix damped_gram(const Statistics& statistics) {
  const Matrix gram = Matrix::copy_of(statistics.gram.tensor());
  const double damping =
      0.015 + 0.2 * static_cast<double>(gram.rows()) / static_cast<double>(statistics.rows);
  std::vector<double> diagonal;
  for (int64_t k = 0; k < gram.rows(); ++k) diagonal.push_back(gram[k][k]);
  lift(diagonal);
  for (int64_t k = 0; k < gram.rows(); ++k) gram[k][k] = static_cast<float>(diagonal[k] * (1 + damping));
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
        basis_(weights, input_powers()) {
    gram_ ? add_whole_metric() : add_metrics_of_blocks();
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
  std::vector<double> input_powers() const {
    std::vector<double> powers(weights_.rows(), 1);
    for (int64_t k = 0; gram_ && k < gram_->rows(); ++k) powers[k] = (*gram_)[k][k];
    return powers;
  }

  void add_whole_metric() {
    Matrix gram = Matrix::copy_of(gram_->tensor());
    basis_.change_inputs(gram);
    gram = gram.transposed();
    basis_.change_inputs(gram);
    if (std::optional<Metric> metric = metric_of(gram, 0, format_.block_size))
      metrics_.push_back(std::move(*metric));
  }

  // Channels that are independent stay so outside a rotated block.
  void add_metrics_of_blocks() {
    const int64_t step = std::lcm(ir::kRotationBlock, format_.block_size);
    const ir::Tensor scales = basis_.input_scales();
    for (int64_t first = 0; first < weights_.rows(); first += step) {
      const int64_t size = std::min(step, weights_.rows() - first);
      Matrix gram(size, size);
      for (int64_t k = 0; k < size; ++k)
        gram[k][k] = static_cast<float>(std::pow(scales.get({first + k}).as_real(), 2));
      passes::rotate_columns(gram.tensor(), kInverseRotation);
      gram = gram.transposed();
      passes::rotate_columns(gram.tensor(), kInverseRotation);
      std::optional<Metric> metric = metric_of(gram, first, format_.block_size);
      if (!metric) return metrics_.clear();
      metrics_.push_back(std::move(*metric));
    }
  }

  // The squared norm of the product of the inputs with these columns.
  double loss_of(const Matrix& columns) {
    return dot(columns.elements(),
               gram_ ? multiplier_.product(*gram_, columns).elements() : columns.elements());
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
  std::vector<Metric> metrics_;  // None if the Gram matrix could not be factorized.
  std::optional<Matrix> offsets_;
};

// Whether squares and sums of the weights stay well within float32.
bool has_ordinary_size(const Matrix& weights) {
  const double norm = std::sqrt(squared_norm(weights.elements()));
  return norm > 1e-10 && norm < 1e10;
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
  if (has_ordinary_size(weights))
    calibrated = LayerRounder(weights, format, statistics, multiplier).round(layer);
  return calibrated ? std::move(*calibrated) : passes::round_to_nearest(layer, format);
}

}  // namespace tilefuse::calibration
