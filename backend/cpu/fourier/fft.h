// The fast Fourier transform in float32, of one signal or of several in the lanes of a vector. Each lane does
// just what a single signal does, so both give the same bits.
#pragma once

#include <cstdint>
#include <vector>

#include "backend/cpu/float4.h"

namespace tilefuse::cpu {

// T is float or Float4.
template <class T>
struct Complex {
  T real;
  T imaginary;

  Complex operator+(const Complex& z) const { return {real + z.real, imaginary + z.imaginary}; }
  Complex operator-(const Complex& z) const { return {real - z.real, imaginary - z.imaginary}; }
  Complex operator*(float x) const { return {real * x, imaginary * x}; }
  template <class U>
  Complex operator*(const Complex<U>& z) const {
    return {real * z.real - imaginary * z.imaginary, real * z.imaginary + imaginary * z.real};
  }
  Complex conjugate() const { return {real, -imaginary}; }
  Complex over_i() const { return {imaginary, -real}; }
};

using Twiddles = std::vector<Complex<float>>;

// exp(-2πi k / n), for the first `count` k.
Twiddles roots_of_unity(int64_t n, int64_t count);

// The forward transform of one length, in O(n log n). A length with only small prime factors takes one pass
// of Stockham's algorithm for each. Any other becomes a convolution of such a length, by Bluestein's.
class Fft {
 public:
  explicit Fft(int64_t length);

  int64_t length() const { return length_; }
  // The elements that each of the two buffers needs.
  int64_t buffer_size() const { return std::ssize(roots_); }
  // Overwrites both buffers, and gives the one that holds the spectrum.
  template <class T>
  Complex<T>* transform(Complex<T>* signal, Complex<T>* spare) const;

 private:
  // A transform of buffer_size() points. Afterwards `data` points to the result.
  template <class T>
  void run_passes(Complex<T>*& data, Complex<T>*& spare) const;

  int64_t length_;
  Twiddles roots_;
  Twiddles chirp_;  // Empty unless it is a convolution.
  Twiddles filter_spectrum_;
};

}  // namespace tilefuse::cpu
