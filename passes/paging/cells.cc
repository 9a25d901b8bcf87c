#include "passes/paging/cells.h"

#include <algorithm>

namespace tilefuse::passes {
namespace {

using ir::Integer;

// Enough to visit each position of the longest context on its own.
constexpr int64_t kMostWork = 1 << 22;

Integer floor_of(Integer dividend, Integer divisor) {
  return dividend / divisor - (dividend % divisor < 0 ? 1 : 0);
}

}  // namespace

void Cells::sweep(const Affine& first, const Affine& last, const std::function<void(const Affine&)>& body) {
  const Affine variable = Affine::variable(runs_.size());
  for (Affine next = first; at_most(next, last); runs_.pop_back()) {
    spend();
    runs_.push_back({next, last, sample(next), {bounds_of(next).low, bounds_of(last).high}});
    try {
      body(variable);
    } catch (...) {
      runs_.pop_back();
      throw;
    }
    next = runs_.back().last + 1;
  }
}

// Along the run of its innermost variable, x changes sign at most once. So the two ends decide, and each of
// them is a question about the variables outside.
bool Cells::is_nonnegative(const Affine& x) {
  const auto [low, high] = bounds_of(x);
  if (low >= 0 || high < 0) return low >= 0;
  const size_t variable = x.depth() - 1;
  const Integer slope = x.coefficient(variable);
  Run& run = runs_[variable];
  const bool answer = is_nonnegative(x.substituted(variable, run.first));
  if (answer != (slope > 0) && answer != is_nonnegative(x.substituted(variable, run.last))) {
    const Affine rest = x.substituted(variable, 0);
    run.last = slope < 0 ? floor_div(rest, -slope) : floor_div(-rest - 1, slope);
    run.bounds.high = std::min(run.bounds.high, bounds_of(run.last).high);
  }
  return answer;
}

Integer Cells::pin(const Affine& x) {
  const Integer value = sample(x);
  equal(x, value);
  return value;
}

Affine Cells::multiply(const Affine& a, const Affine& b) {
  const Affine x = simplified(a);
  const Affine y = simplified(b);
  // Pinning an outer variable makes fewer cells.
  return x.depth() <= y.depth() ? y * pin(x) : x * pin(y);
}

Affine Cells::floor_div(const Affine& dividend, Integer divisor) {
  if (divisor < 0) return floor_div(-dividend, -divisor);
  Affine quotient;
  for (size_t variable = 0; variable < dividend.depth(); ++variable)
    quotient = quotient + Affine::variable(variable) * (dividend.coefficient(variable) / divisor);
  const Affine rest = dividend - quotient * divisor;
  const Integer more = floor_of(sample(rest), divisor);
  at_most(more * divisor, rest);
  at_most(rest, more * divisor + divisor - 1);
  return quotient + more;
}

Integer Cells::sample(const Affine& x) const {
  Integer total = x.constant_term();
  for (size_t variable = 0; variable < x.depth(); ++variable)
    total += x.coefficient(variable) * runs_[variable].sample;
  return total;
}

Affine Cells::simplified(Affine x) const {
  for (size_t variable = x.depth(); variable-- > 0;) {
    const Run& run = runs_[variable];
    if (x.coefficient(variable) != 0 && simplified(run.last - run.first) == 0)
      x = x.substituted(variable, run.first);
  }
  return x;
}

Cells::Bounds Cells::bounds_of(const Affine& x) const {
  Bounds total{x.constant_term(), x.constant_term()};
  for (size_t variable = 0; variable < x.depth(); ++variable) {
    const Integer slope = x.coefficient(variable);
    const auto [low, high] = runs_[variable].bounds;
    total.low += slope * (slope > 0 ? low : high);
    total.high += slope * (slope > 0 ? high : low);
  }
  return total;
}

void Cells::spend() {
  if (++work_ > kMostWork) throw Unproved("it is too irregular to check at every position");
}

}  // namespace tilefuse::passes
