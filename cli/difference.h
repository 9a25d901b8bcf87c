#pragma once

#include <cstddef>
#include <string>

#include "tilefuse/tensor.h"

namespace tilefuse::cli {

// How far a tensor is from what it should be. NaN agrees with NaN, and an infinity with itself.
struct Difference {
  double largest = 0;   // Of any one element.
  double relative = 0;  // The norm of the error over the norm of what was expected.
  // Empty if all is within tolerance. Types, shapes, integers and bools have to agree exactly.
  std::string mismatch;
};

Difference measure_difference(const Tensor& actual, const Tensor& expected, double rtol, double atol);

}  // namespace tilefuse::cli
