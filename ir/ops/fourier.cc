#include "ir/ops/fourier.h"

#include <bit>
#include <complex>
#include <numbers>

#include "support/error.h"

namespace tilefuse::ir {
namespace {

using Complex = std::complex<double>;
using Signal = std::vector<Complex>;

// exp(-2πi k / n)
Complex root_of_unity(size_t k, size_t n) {
  return std::polar(1.0, -2 * std::numbers::pi * static_cast<double>(k) / static_cast<double>(n));
}

// The forward transform of one length. A power of two takes Cooley and Tukey's recursion. For any other,
// Bluestein's identity jk = (j² + k² - (k - j)²) / 2 makes the transform a convolution, of a longer length
// that is a power of two.
class Transform {
 public:
  explicit Transform(size_t length)
      : size_(std::has_single_bit(length) ? length : std::bit_ceil(2 * length - 1)), roots_(size_ / 2) {
    for (size_t k = 0; k < roots_.size(); ++k) roots_[k] = root_of_unity(k, size_);
    if (size_ == length) return;
    Signal filter(size_);
    for (size_t k = 0, square = 0; k < length; square = (square + 2 * k + 1) % (2 * length), ++k) {
      chirp_.push_back(root_of_unity(square, 2 * length));
      filter[k] = filter[(size_ - k) % size_] = std::conj(chirp_[k]) / static_cast<double>(size_);
    }
    filter_spectrum_ = radix2(filter);
  }

  Signal operator()(Signal x) const {
    if (chirp_.empty()) return radix2(x);
    std::ranges::transform(x, chirp_, x.begin(), std::multiplies());
    x.resize(size_);
    x = radix2(x);
    for (size_t k = 0; k < size_; ++k) x[k] = std::conj(x[k] * filter_spectrum_[k]);
    x = radix2(x);
    x.resize(chirp_.size());
    for (size_t k = 0; k < x.size(); ++k) x[k] = std::conj(x[k]) * chirp_[k];
    return x;
  }

 private:
  Signal radix2(const Signal& x) const {
    Signal spectrum(size_);
    radix2(x.data(), 1, spectrum);
    return spectrum;
  }

  void radix2(const Complex* x, size_t stride, std::span<Complex> spectrum) const {
    const size_t half = spectrum.size() / 2;
    if (half == 0) {
      spectrum[0] = *x;
      return;
    }
    radix2(x, 2 * stride, spectrum.first(half));
    radix2(x + stride, 2 * stride, spectrum.last(half));
    for (size_t k = 0; k < half; ++k) {
      const Complex odd = spectrum[half + k] * roots_[k * stride];
      spectrum[half + k] = spectrum[k] - odd;
      spectrum[k] += odd;
    }
  }

  size_t size_;  // A power of two.
  Signal roots_;
  Signal chirp_;  // Empty unless it is a convolution.
  Signal filter_spectrum_;
};

}  // namespace

Types Fourier::infer(Inference& inference) const {
  Type type = inference.only_input();
  if (!is_float(type.element) || type.rank() < 2)
    fail(ErrorKind::kInvalidModel, "{} is no signal of real or complex numbers", type);
  const Size parts = type.shape.back();
  const std::string_view complaint = "its signal's last axis must have size 1 or 2";
  inference.require_at_most(1, parts, complaint);
  inference.require_at_most(parts, 2, complaint);
  inference.require_at_most(1, length, "the transform has no points");
  type.shape[type.rank() - 2] = output_count();
  type.shape.back() = gives_reals() ? 1 : 2;
  return {type};
}

void Fourier::evaluate(const Evaluation& evaluation) const {
  const TensorView& input = evaluation.inputs[0];
  const TensorView& output = evaluation.output();
  if (output.count() == 0) return;
  const size_t axis = output.rank() - 2;
  const int64_t points = length.evaluate(evaluation.symbols);
  const int64_t given = std::min(input.shape[axis], input_count().evaluate(evaluation.symbols));
  const Transform transform(points);
  // The inverse is the forward transform between two conjugations.
  const double sign = inverse ? -1 : 1;
  const double divisor = inverse ? static_cast<double>(points) : 1;

  for_each_index(output.shape.first(axis), [&](const Extents& index) {
    const TensorView from = input.at(index);
    Signal x(points);
    for (int64_t k = 0; k < given; ++k) {
      const bool is_own_mirror = gives_reals() && 2 * k % points == 0;
      const bool is_real = from.shape[1] == 1 || is_own_mirror;
      x[k] = {from.get({k, 0}).as_real(), is_real ? 0 : sign * from.get({k, 1}).as_real()};
      if (gives_reals() && !is_own_mirror) x[points - k] = std::conj(x[k]);
    }
    x = transform(std::move(x));
    const TensorView to = output.at(index);
    for_each_index(to.shape, [&](const Extents& place) {
      const Complex z = x[place[0]] / divisor;
      to.set(place, Scalar::real(place[1] == 0 ? z.real() : sign * z.imag()));
    });
  });
}

}  // namespace tilefuse::ir
