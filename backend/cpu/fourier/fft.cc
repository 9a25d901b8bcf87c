#include "backend/cpu/fourier/fft.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numbers>
#include <utility>

namespace tilefuse::cpu {
namespace {

// In the order of their passes. A butterfly's work grows with the square of an odd radix.
constexpr std::array<int64_t, 7> kRadices{4, 2, 3, 5, 7, 11, 13};

// exp(-2πi k / n) as the product of two entries of short tables, since a sine for each k would cost several
// times as much as the transform.
class UnitCircle {
 public:
  explicit UnitCircle(int64_t n) : shift_(std::bit_width(static_cast<uint64_t>(n)) / 2) {
    const auto exact = [&](int64_t k) {
      const double angle = -2 * std::numbers::pi * static_cast<double>(k) / static_cast<double>(n);
      return Complex<double>{std::cos(angle), std::sin(angle)};
    };
    const int64_t step = int64_t{1} << shift_;
    for (int64_t k = 0; k < step; ++k) fine_.push_back(exact(k));
    for (int64_t k = 0; k < n; k += step) coarse_.push_back(exact(k));
  }

  Complex<float> operator[](int64_t k) const {
    const Complex<double> root = coarse_[k >> shift_] * fine_[k & (std::ssize(fine_) - 1)];
    return {static_cast<float>(root.real), static_cast<float>(root.imaginary)};
  }

 private:
  int shift_;
  std::vector<Complex<double>> fine_;
  std::vector<Complex<double>> coarse_;
};

bool has_only_small_factors(int64_t length) {
  for (const int64_t radix : kRadices) {
    while (length % radix == 0) length /= radix;
  }
  return length == 1;
}

// The least product of twos, threes and fives that is at least `least`.
int64_t fast_length(int64_t least) {
  int64_t best = INT64_MAX;
  for (int64_t fives = 1; fives < 2 * least; fives *= 5) {
    for (int64_t odd = fives; odd < 2 * least; odd *= 3) {
      int64_t length = odd;
      while (length < least) length *= 2;
      best = std::min(best, length);
    }
  }
  return best;
}

// The transform of kRadix points, whose roots of unity are given.
template <size_t kRadix, class T>
[[gnu::always_inline]] inline std::array<Complex<T>, kRadix> butterfly(
    const std::array<Complex<T>, kRadix>& x, const std::array<Complex<float>, kRadix>& roots) {
  if constexpr (kRadix == 2) {
    return {x[0] + x[1], x[0] - x[1]};
  } else if constexpr (kRadix == 4) {
    const Complex<T> even_sum = x[0] + x[2];
    const Complex<T> even_difference = x[0] - x[2];
    const Complex<T> odd_sum = x[1] + x[3];
    const Complex<T> odd_difference = (x[1] - x[3]).over_i();
    return {even_sum + odd_sum, even_difference + odd_difference, even_sum - odd_sum,
            even_difference - odd_difference};
  } else {
    // Points j and -j share a cosine and a sine, and so do bins k and -k.
    std::array<Complex<T>, kRadix> y;
    y[0] = x[0];
#pragma GCC unroll 8
    for (size_t k = 1; k <= kRadix / 2; ++k) {
      Complex<T> cosines = x[0] + (x[1] + x[kRadix - 1]) * roots[k].real;
      Complex<T> sines = (x[1] - x[kRadix - 1]) * roots[k].imaginary;
#pragma GCC unroll 8
      for (size_t j = 2; j <= kRadix / 2; ++j) {
        cosines = cosines + (x[j] + x[kRadix - j]) * roots[j * k % kRadix].real;
        sines = sines + (x[j] - x[kRadix - j]) * roots[j * k % kRadix].imaginary;
      }
      y[0] = y[0] + (x[k] + x[kRadix - k]);
      y[k] = cosines - sines.over_i();
      y[kRadix - k] = cosines + sines.over_i();
    }
    return y;
  }
}

// Splits each of `count` interleaved transforms into kRadix shorter ones, which are interleaved again. So the
// last pass leaves the spectrum in its natural order.
template <size_t kRadix, class T>
void stockham_pass(const Twiddles& roots, int64_t count, const Complex<T>* from, Complex<T>* to) {
  const int64_t distance = std::ssize(roots) / static_cast<int64_t>(kRadix);
  std::array<Complex<float>, kRadix> own_roots;
  for (size_t k = 0; k < kRadix; ++k) own_roots[k] = roots[k * distance];

  for (int64_t start = 0; start < distance; start += count) {
    std::array<Complex<float>, kRadix> twiddles;
#pragma GCC unroll 16
    for (size_t k = 0; k < kRadix; ++k) twiddles[k] = roots[k * start];
    for (int64_t i = 0; i < count; ++i) {
      std::array<Complex<T>, kRadix> x;
#pragma GCC unroll 16
      for (size_t j = 0; j < kRadix; ++j) x[j] = from[start + j * distance + i];
      const std::array<Complex<T>, kRadix> y = butterfly(x, own_roots);
#pragma GCC unroll 16
      for (size_t k = 0; k < kRadix; ++k)
        to[kRadix * start + k * count + i] = k == 0 || start == 0 ? y[k] : y[k] * twiddles[k];
    }
  }
}

template <class T, size_t... kPositions>
constexpr auto passes_for(std::index_sequence<kPositions...> /*positions*/) {
  return std::array{stockham_pass<kRadices[kPositions], T>...};
}

}  // namespace

Twiddles roots_of_unity(int64_t n, int64_t count) {
  Twiddles roots(count);
  const UnitCircle circle(n);
  for (int64_t k = 0; k < count; ++k) roots[k] = circle[k];
  return roots;
}

Fft::Fft(int64_t length) : length_(length) {
  const int64_t size = has_only_small_factors(length) ? length : fast_length(2 * length - 1);
  roots_ = roots_of_unity(size, size);
  if (size == length) return;

  // Since jk = (j² + k² - (k - j)²) / 2, a transform is a convolution between two products with a chirp.
  const UnitCircle circle(2 * length);
  Twiddles filter(size);
  for (int64_t k = 0, square = 0; k < length; square = (square + 2 * k + 1) % (2 * length), ++k) {
    chirp_.push_back(circle[square]);
    filter[k] = filter[k == 0 ? 0 : size - k] = chirp_[k].conjugate() * (1 / static_cast<float>(size));
  }
  Twiddles buffer(size);
  Complex<float>* data = filter.data();
  Complex<float>* spare = buffer.data();
  run_passes(data, spare);
  filter_spectrum_ = std::move(data == filter.data() ? filter : buffer);
}

template <class T>
void Fft::run_passes(Complex<T>*& data, Complex<T>*& spare) const {
  constexpr auto kPasses = passes_for<T>(std::make_index_sequence<kRadices.size()>());
  int64_t count = 1;
  for (size_t i = 0; count < buffer_size(); ++i) {
    for (; buffer_size() % (count * kRadices[i]) == 0; count *= kRadices[i]) {
      kPasses[i](roots_, count, data, spare);
      std::swap(data, spare);
    }
  }
}

template <class T>
Complex<T>* Fft::transform(Complex<T>* signal, Complex<T>* spare) const {
  if (chirp_.empty()) {
    run_passes(signal, spare);
    return signal;
  }
  for (int64_t k = 0; k < length_; ++k) signal[k] = signal[k] * chirp_[k];
  std::fill(signal + length_, signal + buffer_size(), Complex<T>{});
  run_passes(signal, spare);
  // The way back is a forward transform between two conjugations.
  for (int64_t k = 0; k < buffer_size(); ++k) signal[k] = (signal[k] * filter_spectrum_[k]).conjugate();
  run_passes(signal, spare);
  for (int64_t k = 0; k < length_; ++k) signal[k] = signal[k].conjugate() * chirp_[k];
  return signal;
}

template Complex<float>* Fft::transform(Complex<float>*, Complex<float>*) const;
template Complex<Float4>* Fft::transform(Complex<Float4>*, Complex<Float4>*) const;

}  // namespace tilefuse::cpu
