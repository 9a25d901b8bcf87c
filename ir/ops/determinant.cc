#include "ir/ops/determinant.h"

#include <cmath>

#include "support/error.h"

namespace tilefuse::ir {
namespace {

// Gaussian elimination with partial pivoting, which overwrites the matrix.
double eliminate(double* matrix, int64_t side) {
  if (std::ranges::any_of(std::span(matrix, side * side), [](double x) { return std::isnan(x); })) return NAN;
  const auto row = [&](int64_t number) { return matrix + number * side; };
  // The product of the pivots keeps its exponent apart, so that only the result can overflow.
  double significand = 1;
  int exponent = 0;
  for (int64_t k = 0; k < side; ++k) {
    double* top = row(k);
    double* best = top;
    for (int64_t i = k + 1; i < side; ++i) {
      if (std::abs(row(i)[k]) > std::abs(best[k])) best = row(i);
    }
    if (best[k] == 0) return 0;
    if (best != top) {
      std::swap_ranges(top + k, top + side, best + k);
      significand = -significand;
    }
    int shift = 0;
    significand = std::frexp(significand * top[k], &shift);
    if (std::isfinite(significand)) exponent += shift;
    for (int64_t i = k + 1; i < side; ++i) {
      double* lower = row(i);
      const double factor = lower[k] / top[k];
#pragma omp simd
      for (int64_t j = k + 1; j < side; ++j) lower[j] -= factor * top[j];
    }
  }
  return std::ldexp(significand, exponent);
}

}  // namespace

Types Determinant::infer(Inference& inference) {
  Type type = inference.only_input();
  if (!is_float(type.element) || type.rank() < 2)
    fail(ErrorKind::kInvalidModel, "{} holds no matrices of floats", type);
  inference.require_equal(type.shape[type.rank() - 2], type.shape.back(), "its matrices are not square");
  type.shape.resize(type.rank() - 2);
  return {type};
}

void Determinant::evaluate(const Evaluation& evaluation) {
  const TensorView& input = evaluation.inputs[0];
  const TensorView& output = evaluation.output();
  if (output.count() == 0) return;
  const int64_t side = input.shape.back();
  const Tensor matrix = Tensor::allocate(ElementType::kFloat64, {side, side});
  for_each_index(output.shape, [&](const Extents& index) {
    copy_elements(input.at(index), matrix);
    output.set(index, Scalar::real(eliminate(reinterpret_cast<double*>(matrix.data), side)));
  });
}

}  // namespace tilefuse::ir
