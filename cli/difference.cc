#include "cli/difference.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "cli/display.h"

namespace tilefuse::cli {

Difference measure_difference(const Tensor& actual, const Tensor& expected, double rtol, double atol) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (actual.type() != expected.type() || actual.shape() != expected.shape()) {
    return {kInfinity, kInfinity,
            fmt::format("it is {}, but should be {}", format_type(actual), format_type(expected))};
  }
  const Tensor got = actual.cast(ElementType::kFloat64);
  const Tensor wanted = expected.cast(ElementType::kFloat64);
  const size_t width = bits_of(actual.type()) / 8;

  Difference difference;
  double squared_error = 0;
  double squared_norm = 0;
  size_t wrong = 0;
  for (size_t i = 0; i < got.element_count(); ++i) {
    const double x = got.elements<double>()[i];
    const double y = wanted.elements<double>()[i];
    const bool same = x == y || (std::isnan(x) && std::isnan(y));
    const double error = same ? 0 : std::isfinite(x - y) ? std::abs(x - y) : kInfinity;
    difference.largest = std::max(difference.largest, error);
    squared_error += error * error;
    if (std::isfinite(y)) squared_norm += y * y;

    // Integers also go by their bytes, since float64 cannot tell the largest apart.
    const bool is_close = is_float(actual.type())
                              ? same || (error < kInfinity && error <= atol + rtol * std::abs(y))
                              : same && std::ranges::equal(actual.bytes().subspan(i * width, width),
                                                           expected.bytes().subspan(i * width, width));
    if (!is_close && wrong++ == 0)
      difference.mismatch = fmt::format("element {} is {}, but should be {}", i, x, y);
  }
  if (wrong > 1) difference.mismatch += fmt::format(" ({} of {} are wrong)", wrong, got.element_count());
  if (squared_error > 0)
    difference.relative = std::isinf(squared_error) ? kInfinity : std::sqrt(squared_error / squared_norm);
  return difference;
}

}  // namespace tilefuse::cli
