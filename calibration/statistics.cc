#include "calibration/statistics.h"

#include <cmath>
#include <ranges>

#include "ir/ops/elementwise.h"
#include "support/parallel.h"

namespace tilefuse::calibration {
namespace {

using ir::Value;

constexpr int64_t kChunkRows = 2048;

// What the layer's one result is added to, if that is known by now.
const Value* residual_of(const passes::Layer& layer, const Frontier& frontier) {
  if (layer.weights.size() != 1 || layer.weights.front().readers.size() != 1) return nullptr;
  for (const Value* sum = layer.weights.front().readers.front()->output();;) {
    const ir::Node* next = sum->sole_consumer();
    const auto* add = next ? next->op().as<ir::Elementwise>() : nullptr;
    if (!add || add->function != ir::Function::kAdd || next->output()->type() != sum->type()) return nullptr;
    const Value* other = next->input(next->input(0) == sum ? 1 : 0);
    if (!other->constant())
      return other->type() == sum->type() && frontier.values.contains(other) ? other : nullptr;
    sum = next->output();
  }
}

// A copy of the value's rows, in all the frontiers.
Matrix rows_of(const Value* value, std::span<const Frontier> frontiers) {
  std::vector<Matrix> parts;
  int64_t rows = 0;
  for (const Frontier& frontier : frontiers)
    rows += parts.emplace_back(Matrix::of(frontier.values.at(value))).rows();
  Matrix all(rows, parts.front().columns());
  for (auto next = all.elements().begin(); const Matrix& part : parts)
    next = std::ranges::copy(part.elements(), next).out;
  return all;
}

Matrix difference(const Value* value, std::span<const Frontier> exact, const Matrix& quantized) {
  Matrix rows = rows_of(value, exact);
  add_scaled(rows.elements(), -1, quantized.elements());
  return rows;
}

// A few tokens, such as the first that attention rests on, have activations a thousand times the others'. In
// a sum of squares they would be all that counts, so their weight is lowered.
void limit_outliers(const Matrix& rows, std::span<float> weights) {
  constexpr double kLimit = 2;  // Times the norm that nine rows in ten stay under.
  std::vector<double> norms(rows.rows());
  parallel_for(rows.rows(), [&](int64_t row) { norms[row] = std::sqrt(squared_norm(rows[row])); });
  if (!std::ranges::all_of(norms, [](double norm) { return std::isfinite(norm); })) return;
  std::vector<double> sorted = norms;
  const auto ninth_decile = sorted.begin() + std::ssize(sorted) * 9 / 10;
  std::ranges::nth_element(sorted, ninth_decile);
  const double limit = kLimit * *ninth_decile;
  for (const auto [weight, norm] : std::views::zip(weights, norms)) {
    if (limit > 0 && norm > limit) weight = std::min(weight, static_cast<float>(limit / norm));
  }
}

void scale_rows(const Matrix& rows, std::span<const float> weights) {
  for (int64_t row = 0; row < rows.rows(); ++row) {
    if (weights[row] != 1) scale(rows[row], weights[row]);
  }
}

class Gatherer {
 public:
  Gatherer(const passes::Layer& layer, const Matrix& weights, const Value* residual, bool has_drift,
           Multiplier& multiplier)
      : input_(layer.input),
        residual_(residual),
        weights_(weights),
        multiplier_(multiplier),
        weighs_first_(residual || weights.columns() < weights.rows()),
        sums_{.gram = {weights.rows(), weights.rows()}} {
    const int64_t columns = weighs_first_ ? weights.columns() : weights.rows();
    if (has_drift) sums_.drift = {{{weights.rows(), columns}, {weights.rows(), columns}}};
  }

  void add(std::span<const Frontier> quantized, std::span<const Frontier> exact, size_t half) {
    const Matrix rows = rows_of(input_, quantized);
    if (rows.rows() == 0) return;
    std::vector<float> weights(rows.rows(), 1);
    limit_outliers(rows, weights);
    Matrix drift;
    if (sums_.drift) {
      drift = difference(input_, exact, rows);
      if (weighs_first_) drift = multiplier_.product(drift, weights_);
      if (residual_)
        add_scaled(drift.elements(), 1,
                   difference(residual_, exact, rows_of(residual_, quantized)).elements());
      limit_outliers(drift, weights);
      scale_rows(drift, weights);
    }
    scale_rows(rows, weights);
    sums_.rows += rows.rows();
    add_scaled(sums_.gram.elements(), 1, multiplier_.inner_products(rows, rows).elements());
    if (sums_.drift)
      add_scaled((*sums_.drift)[half].elements(), 1, multiplier_.inner_products(rows, drift).elements());
  }

  std::optional<Statistics> finish() && {
    const auto is_finite = [](const Matrix& matrix) {
      return std::isfinite(squared_norm(matrix.elements()));
    };
    if (2 * sums_.rows < weights_.rows() || squared_norm(sums_.gram.elements()) == 0 ||
        !is_finite(sums_.gram))
      return std::nullopt;
    if (sums_.drift && !std::ranges::all_of(*sums_.drift, is_finite)) sums_.drift.reset();
    if (sums_.drift && !weighs_first_) {
      for (Matrix& half : *sums_.drift) half = multiplier_.product(half, weights_);
    }
    return std::move(sums_);
  }

 private:
  const Value* input_;
  const Value* residual_;
  const Matrix& weights_;
  Multiplier& multiplier_;
  bool
      weighs_first_;  // Whether Y' (X - Y) W is multiplied from the right, which is less work if W is narrow.
  Statistics sums_;
};

}  // namespace

std::optional<Statistics> gather_statistics(const passes::Layer& layer, const Matrix& weights,
                                            std::span<const Frontier> quantized,
                                            std::span<const Frontier> exact, Multiplier& multiplier) {
  if (!quantized.front().values.contains(layer.input)) return std::nullopt;
  // Where sizes depend on data, the two runs may not have the same rows.
  const bool has_drift = std::ranges::equal(quantized, exact, {}, &Frontier::symbols, &Frontier::symbols);
  const Value* residual = has_drift ? residual_of(layer, quantized.front()) : nullptr;
  Gatherer gatherer(layer, weights, residual, has_drift, multiplier);
  const size_t middle = quantized.size() / 2;
  int64_t elements = 0;
  for (size_t begin = 0, end = 1; end <= quantized.size(); ++end) {
    elements += quantized[end - 1].values.at(layer.input).count();
    if (elements < kChunkRows * layer.depth() && end != middle && end != quantized.size()) continue;
    gatherer.add(quantized.subspan(begin, end - begin), has_drift ? exact.subspan(begin, end - begin) : exact,
                 end > middle ? 1 : 0);
    begin = end;
    elements = 0;
  }
  return std::move(gatherer).finish();
}

}  // namespace tilefuse::calibration
