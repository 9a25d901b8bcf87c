#pragma once

#include <algorithm>
#include <span>

#include "ir/tensor.h"
#include "ir/type.h"

namespace tilefuse::calibration {

// Dense rows of float32. Copies share them.
class Matrix {
 public:
  Matrix() = default;
  // Of zeros.
  Matrix(int64_t rows, int64_t columns)
      : tensor_(ir::Tensor::allocate(ElementType::kFloat32, {rows, columns})) {
    std::ranges::fill(elements(), 0);
  }
  // The vectors along a tensor's last axis. It shares them if they are dense float32 already.
  static Matrix of(const ir::Tensor& tensor) {
    const bool suits = tensor.type == ElementType::kFloat32 && tensor.is_dense() && tensor.owner;
    Matrix matrix;
    const ir::Tensor dense = suits ? tensor : tensor.cast(ElementType::kFloat32);
    const int64_t columns = tensor.rank() > 0 ? std::max<int64_t>(tensor.shape.back(), 1) : 1;
    matrix.tensor_ = {ir::TensorView::dense(dense.type, {dense.count() / columns, columns}, dense.data),
                      dense.owner};
    return matrix;
  }
  static Matrix copy_of(const ir::TensorView& view) {
    return of(ir::Tensor{view}.cast(ElementType::kFloat32));
  }

  int64_t rows() const { return tensor_.shape[0]; }
  int64_t columns() const { return tensor_.shape[1]; }
  std::span<float> elements() const {
    return {reinterpret_cast<float*>(tensor_.data), static_cast<size_t>(rows() * columns())};
  }
  std::span<float> operator[](int64_t row) const { return elements().subspan(row * columns(), columns()); }

  const ir::Tensor& tensor() const { return tensor_; }
  Matrix transposed() const { return copy_of(tensor_.transposed(ir::Axes{1, 0})); }

 private:
  ir::Tensor tensor_;
};

double dot(std::span<const float> a, std::span<const float> b);
inline double squared_norm(std::span<const float> values) { return dot(values, values); }
int64_t position_of_largest(std::span<const float> values);
// to += factor * from
void add_scaled(std::span<float> to, float factor, std::span<const float> from);
void scale(std::span<float> values, float factor);

// Replaces a symmetric H by the upper triangular U for which H = U' U. Gives false unless H is positive
// definite.
bool factorize(const Matrix& matrix);
// Replaces B by the X for which U' X = B.
void solve_transposed(const Matrix& upper, const Matrix& right);

// Turns logits into the logarithms of their probabilities.
void log_softmax(std::span<float> logits);
// From such logarithms.
double kl_divergence(std::span<const float> original, std::span<const float> changed);

}  // namespace tilefuse::calibration
