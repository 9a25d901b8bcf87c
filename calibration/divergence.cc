#include "calibration/divergence.h"

#include <cmath>
#include <ranges>

#include "calibration/sweep.h"
#include "support/parallel.h"

namespace tilefuse::calibration {

bool predicts_tokens(const ir::Graph& model) {
  const ir::Value* output = judged_output(model);
  const std::optional<int64_t> vocabulary = SampleReader(model).vocabulary();
  if (!output || !vocabulary || output->rank() != 3) return false;
  const auto port = model.signature().outputs.begin() +
                    (std::ranges::find(model.outputs(), output) - model.outputs().begin());
  // Either of the two may be padded.
  return port->name.contains("logits") && output->shape().back().constant() > *vocabulary * 9 / 10;
}

void DivergenceMeter::Sums::operator+=(const Sums& more) {
  rows += more.rows;
  agreements += more.agreements;
  predicted += more.predicted;
  squared_error += more.squared_error;
  squared_norm += more.squared_norm;
  cosine += more.cosine;
  kl += more.kl;
  surprisal += more.surprisal;
  original_surprisal += more.original_surprisal;
}

DivergenceMeter::Sums DivergenceMeter::of_row(std::span<const float> original, std::span<const float> changed,
                                              std::optional<int64_t> next) const {
  // Elements that both have masked out are left out.
  if (const auto is_masked = [](float value) { return value == -INFINITY; };
      std::ranges::any_of(original, is_masked)) {
    std::vector<float> before;
    std::vector<float> after;
    for (const auto [one, other] : std::views::zip(original, changed)) {
      if (is_masked(one) && is_masked(other)) continue;
      before.push_back(one);
      after.push_back(other);
    }
    if (before.size() < original.size()) return before.empty() ? Sums() : of_row(before, after, std::nullopt);
  }
  Sums sums{.rows = 1, .agreements = position_of_largest(original) == position_of_largest(changed) ? 1 : 0};
  sums.squared_norm = squared_norm(original);
  const double changed_norm = squared_norm(changed);
  const double product = dot(original, changed);
  sums.squared_error = std::max(sums.squared_norm + changed_norm - 2 * product, 0.0);
  sums.cosine = sums.squared_error == 0 ? 1
                : product == 0          ? 0
                                        : product / std::sqrt(sums.squared_norm * changed_norm);
  if (!has_logits_) return sums;

  std::vector<float> before(original.begin(), original.end());
  std::vector<float> after(changed.begin(), changed.end());
  log_softmax(before);
  log_softmax(after);
  sums.kl = kl_divergence(before, after);
  if (!next || *next >= std::ssize(before)) return sums;
  sums.predicted = 1;
  sums.surprisal = -after[*next];
  sums.original_surprisal = -before[*next];
  return sums;
}

void DivergenceMeter::add(const Sample& sample, const ir::Tensor& original, const ir::Tensor& changed) {
  if (original.count() != changed.count()) return;
  const Matrix before = Matrix::of(original);
  const Matrix after = Matrix::of(changed);
  const bool has_row_for_each_token = before.rows() == std::ssize(sample.tokens);
  std::vector<Sums> rows(before.rows());
  parallel_for(before.rows(), [&](int64_t row) {
    const bool knows_next = has_row_for_each_token && row + 1 < before.rows();
    rows[row] =
        of_row(before[row], after[row], knows_next ? std::optional(sample.tokens[row + 1]) : std::nullopt);
  });
  for (const Sums& row : rows) sums_ += row;
}

Divergence DivergenceMeter::result() const {
  if (sums_.rows == 0) return {};
  const auto rows = static_cast<double>(sums_.rows);
  const auto predicted = static_cast<double>(std::max<int64_t>(sums_.predicted, 1));
  Divergence divergence{sums_.rows,
                        sums_.squared_error == 0 ? 0 : std::sqrt(sums_.squared_error / sums_.squared_norm),
                        sums_.cosine / rows, static_cast<double>(sums_.agreements) / rows};
  if (has_logits_) {
    divergence.predictions = {std::max(sums_.kl / rows, 0.0), std::exp(sums_.surprisal / predicted),
                              std::exp(sums_.original_surprisal / predicted)};
  }
  return divergence;
}

}  // namespace tilefuse::calibration
