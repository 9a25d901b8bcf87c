#include "calibration/error_feedback.h"

#include <array>
#include <cmath>
#include <ranges>

#include "support/parallel.h"

namespace tilefuse::calibration {
namespace {

// Columns are independent, so a strip of them is rounded at once, with one in each lane.
constexpr int kLanes = 32;
using Lanes = std::array<float, kLanes>;

template <class Function>
[[gnu::always_inline]] inline Lanes lanes_of(const Function& function) {
  Lanes lanes;
#pragma omp simd
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = function(lane);
  return lanes;
}

// from - the sum of factors[j] * rows[j]
Lanes less_products(const Lanes& from, const float* factors, const Lanes* rows, int64_t count) {
  using Vector [[gnu::vector_size(16)]] = float;
  constexpr int kVectors = sizeof(Lanes) / sizeof(Vector);
  struct Registers {
    Vector parts[kVectors];
  };
  auto rest = std::bit_cast<Registers>(from);
  for (int64_t j = 0; j < count; ++j) {
    const auto row = std::bit_cast<Registers>(rows[j]);
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) rest.parts[v] -= factors[j] * row.parts[v];
  }
  return std::bit_cast<Lanes>(rest);
}

// The values of the codes, in a form that vectorizes. Those of FP4 are half a unit apart below 2, and two
// units above 4.
struct Grid {
  explicit Grid(ElementType codes)
      : lowest(static_cast<float>(ir::lowest_of(codes).as_real())),
        largest(static_cast<float>(ir::largest_of(codes).as_real())),
        fine_below(is_float(codes) ? 2 : 0),
        coarse_above(is_float(codes) ? 4 : INFINITY) {}

  float nearest(float x) const {
    constexpr float kNoFraction = 0x1.8p23F;  // Adding it rounds to a whole number.
    x = x > lowest ? x : lowest;
    x = x < largest ? x : largest;
    const float size = std::abs(x);
    const float shift = size < fine_below     ? kNoFraction / 2
                        : size > coarse_above ? kNoFraction * 2
                                              : kNoFraction;
    return x + shift - shift;
  }

  float lowest;
  float largest;
  float fine_below;
  float coarse_above;
};

class Strip {
 public:
  Strip(const Metric& metric, const passes::WeightFormat& format, const passes::QuantizedWeight& result,
        Range columns)
      : upper_(metric.upper),
        format_(format),
        result_(result),
        columns_(columns),
        grid_(format.codes),
        rounder_(format.codes),
        outer_scale_(result.outer_scale()),
        largest_scale_(static_cast<float>(ir::largest_of(format.scale).as_real())),
        values_(upper_.rows()),
        errors_(upper_.rows()),
        wanted_(upper_.rows()),
        codes_(upper_.rows()) {}

  // Rounds the rows of the weight that U has at `places`, once all later ones are done. Gives the losses.
  Lanes round_block(Range places, int64_t first_row, const std::optional<Matrix>& offsets,
                    const Matrix& weight) {
    const int64_t end = places.begin + places.size;
    for (int64_t k = places.begin; k < end; ++k) {
      values_[k] = load(weight[first_row + k - places.begin]);
      wanted_[k] = less_products(offsets ? load((*offsets)[k]) : Lanes{}, upper_[k].data() + end,
                                 errors_.data() + end, upper_.rows() - end);
    }
    const Lanes scales = best_scales(places);
    const Lanes losses = round(places, scales);
    for (int64_t k = places.begin; k < end; ++k)
      store(first_row + k - places.begin, codes_[k], scales, weight);
    for (int64_t lane = 0; lane < columns_.size; ++lane)
      result_.parts.scale.set({first_row / format_.block_size, columns_.begin + lane},
                              ir::Scalar::real(scales[lane]));
    return losses;
  }

 private:
  Lanes load(std::span<const float> row) const {
    Lanes lanes{};
    std::copy_n(row.begin() + columns_.begin, columns_.size, lanes.begin());
    return lanes;
  }

  void store(int64_t row, const Lanes& codes, const Lanes& scales, const Matrix& weight) const {
    const ir::TensorView& all = result_.parts.codes;
    const int bits = bits_of(all.type);
    for (int64_t lane = 0; lane < columns_.size; ++lane) {
      const int64_t position = (row * all.strides[0] + columns_.begin + lane) * bits;
      ir::write_code(all.data + position / 8, static_cast<int>(position % 8), bits,
                     rounder_.encode(codes[lane]));
      weight[row][columns_.begin + lane] = codes[lane] * (scales[lane] * outer_scale_);
    }
  }

  // The value of element k that cancels row k, given the errors of the block's later elements.
  Lanes target_of(int64_t k, int64_t end) const {
    const float* row = upper_[k].data();
    const Lanes rest = less_products(wanted_[k], row + k + 1, errors_.data() + k + 1, end - k - 1);
    const float reciprocal = 1 / row[k];
    return lanes_of([&](int lane) { return values_[k][lane] + rest[lane] * reciprocal; });
  }

  // The target of the largest magnitude, were the block not rounded at all.
  Lanes extremes(Range places) {
    Lanes extreme{};
    for (int64_t end = places.begin + places.size, k = end - 1; k >= places.begin; --k) {
      const Lanes target = target_of(k, end);
      errors_[k] = lanes_of([&](int lane) { return target[lane] - values_[k][lane]; });
      extreme = lanes_of([&](int lane) {
        return std::abs(target[lane]) > std::abs(extreme[lane]) ? target[lane] : extreme[lane];
      });
    }
    return extreme;
  }

  Lanes best_scales(Range places) {
    const Lanes extreme = extremes(places);
    const auto [first, last, count] = format_.search;
    Lanes best{};
    Lanes least{};
    for (int turn = 0; turn < count; ++turn) {
      const float target =
          std::lerp(first, last, (static_cast<float>(turn)) / static_cast<float>(std::max(count - 1, 1)));
      Lanes scales{};
      for (int64_t lane = 0; lane < columns_.size; ++lane) {
        const float wanted = (target < 0 ? extreme[lane] : std::abs(extreme[lane])) / target / outer_scale_;
        scales[lane] = static_cast<float>(
            ir::Scalar::real(std::min(wanted, largest_scale_)).cast(format_.scale).as_real());
      }
      const Lanes losses = round(places, scales);
      for (int lane = 0; lane < kLanes; ++lane) {
        if (turn > 0 && losses[lane] >= least[lane]) continue;
        least[lane] = losses[lane];
        best[lane] = scales[lane];
      }
    }
    return best;
  }

  Lanes round(Range places, const Lanes& scales) {
    const Grid grid = grid_;
    const Lanes steps = lanes_of([&](int lane) { return scales[lane] * outer_scale_; });
    const Lanes reciprocals = lanes_of([&](int lane) { return steps[lane] == 0 ? 0 : 1 / steps[lane]; });
    Lanes losses{};
    for (int64_t end = places.begin + places.size, k = end - 1; k >= places.begin; --k) {
      const Lanes target = target_of(k, end);
      const float pivot = upper_[k][k];
      const Lanes codes = codes_[k] =
          lanes_of([&](int lane) { return grid.nearest(target[lane] * reciprocals[lane]); });
      errors_[k] = lanes_of([&](int lane) { return codes[lane] * steps[lane] - values_[k][lane]; });
      losses = lanes_of([&](int lane) {
        const float left = (codes[lane] * steps[lane] - target[lane]) * pivot;
        return losses[lane] + left * left;
      });
    }
    return losses;
  }

  const Matrix& upper_;
  const passes::WeightFormat& format_;
  const passes::QuantizedWeight& result_;
  Range columns_;
  Grid grid_;
  passes::Rounder rounder_;
  float outer_scale_;
  float largest_scale_;
  // In U's order.
  std::vector<Lanes> values_;
  std::vector<Lanes> errors_;  // q - w
  std::vector<Lanes> wanted_;  // z, less the terms of the later blocks.
  std::vector<Lanes> codes_;
};

}  // namespace

void round_with_feedback(const Metric& metric, const std::optional<Matrix>& offsets,
                         const passes::WeightFormat& format, const Matrix& weight,
                         const passes::QuantizedWeight& result, std::span<double> losses) {
  parallel_for(ceil_div(weight.columns(), kLanes), [&](int64_t index) {
    const Range columns{index * kLanes, std::min<int64_t>(kLanes, weight.columns() - index * kLanes)};
    Strip strip(metric, format, result, columns);
    int64_t place = metric.upper.rows();
    for (const Range block : std::views::reverse(metric.blocks)) {
      place -= block.size;
      const Lanes left = strip.round_block({place, block.size}, block.begin, offsets, weight);
      for (int64_t lane = 0; lane < columns.size; ++lane) losses[columns.begin + lane] += left[lane];
    }
  });
}

}  // namespace tilefuse::calibration
