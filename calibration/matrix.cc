#include "calibration/matrix.h"

#include <Eigen/Cholesky>

#include "support/parallel.h"

namespace tilefuse::calibration {
namespace {

using RowMajor = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

Eigen::Map<const Eigen::ArrayXf> array_of(std::span<const float> values) {
  return {values.data(), std::ssize(values)};
}
Eigen::Map<Eigen::ArrayXf> array_of(std::span<float> values) { return {values.data(), std::ssize(values)}; }

// A logit of minus infinity would make NaN of a term that is zero.
constexpr float kLeastLogarithm = -1e4;

}  // namespace

double dot(std::span<const float> a, std::span<const float> b) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t i = 0; i < a.size(); ++i) sum += static_cast<double>(a[i]) * b[i];
  return sum;
}

int64_t position_of_largest(std::span<const float> values) {
  return std::ranges::find(values, array_of(values).maxCoeff()) - values.begin();
}

void add_scaled(std::span<float> to, float factor, std::span<const float> from) {
  array_of(to) += factor * array_of(from);
}

void scale(std::span<float> values, float factor) { array_of(values) *= factor; }

bool factorize(const Matrix& matrix) {
  // Read by columns, the upper triangle is the lower one.
  Eigen::Map<Eigen::MatrixXf> columns(matrix.elements().data(), matrix.rows(), matrix.rows());
  const Eigen::LLT<Eigen::Ref<Eigen::MatrixXf>> in_place(columns);
  columns.triangularView<Eigen::StrictlyUpper>().setZero();
  return in_place.info() == Eigen::Success && columns.diagonal().allFinite();
}

void solve_transposed(const Matrix& upper, const Matrix& right) {
  constexpr int64_t kBand = 96;
  const Eigen::Map<const Eigen::MatrixXf> lower(upper.elements().data(), upper.rows(), upper.rows());
  Eigen::Map<RowMajor> all(right.elements().data(), right.rows(), right.columns());
  parallel_for(ceil_div(right.columns(), kBand), [&](int64_t index) {
    auto columns = all.middleCols(index * kBand, std::min(kBand, right.columns() - index * kBand));
    Eigen::MatrixXf band = columns;
    lower.triangularView<Eigen::Lower>().solveInPlace(band);
    columns = band;
  });
}

void log_softmax(std::span<float> logits) {
  auto values = array_of(logits);
  values = (values - values.maxCoeff()).max(kLeastLogarithm);
  values -= std::log(values.exp().sum());
}

double kl_divergence(std::span<const float> original, std::span<const float> changed) {
  return (array_of(original).exp() * (array_of(original) - array_of(changed))).sum();
}

}  // namespace tilefuse::calibration
