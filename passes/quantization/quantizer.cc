#include "passes/quantization/quantizer.h"

#include <oneapi/tbb/parallel_for.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ir/minifloat.h"
#include "support/error.h"
#include "support/forks.h"

namespace tilefuse::passes {
namespace {

using enum ElementType;

double square(double x) { return x * x; }

void for_each_band(int64_t count, const auto& body) {
  if (engage_tbb()) return tbb::parallel_for(int64_t{0}, count, body);
  for (int64_t band = 0; band < count; ++band) body(band);
}

std::span<float> floats_of(const ir::Tensor& dense) {
  return {reinterpret_cast<float*>(dense.data), static_cast<size_t>(dense.count())};
}

void rotate_columns(const ir::Tensor& dense) {
  const int64_t depth = dense.shape[dense.rank() - 2];
  const int64_t columns = dense.shape.back();
  for (int64_t first = 0; first < dense.count(); first += depth * columns) {
    for_each_band(depth / ir::kRotationBlock, [&](int64_t band) {
      float* row = floats_of(dense).data() + first + band * ir::kRotationBlock * columns;
      for (int64_t column = 0; column < columns; ++column)
        ir::rotate_blocks(row + column, ir::kRotationBlock, columns, 1);
    });
  }
}

// The nearest code to a number, for a type of at most 8 bits.
class Rounder {
 public:
  explicit Rounder(ElementType type)
      : minifloat_(ir::minifloat_of(type)),
        lowest_(static_cast<float>(ir::lowest_of(type).as_real())),
        largest_(static_cast<float>(ir::largest_of(type).as_real())) {}

  int encode(float x) const {
    constexpr float kNoFraction = 0x1.8p23F;  // Adding it rounds to a whole number.
    x = std::clamp(x, lowest_, largest_);
    return minifloat_ ? minifloat_->encode(x) : static_cast<int>(x + kNoFraction - kNoFraction);
  }
  float decode(int code) const { return minifloat_ ? minifloat_->decode(code) : static_cast<float>(code); }

  // The nearest code of less magnitude, for a code that is not zero.
  int toward_zero(int code) const {
    float x = decode(code);
    while (encode(x) == code) x -= x / 256;
    return encode(x);
  }

 private:
  const ir::Minifloat* minifloat_;
  float lowest_;
  float largest_;
};

// One way to round a block.
struct Attempt {
  ir::Scalar scale;
  std::vector<int> codes;
  double squared_error = 0;
};

class BlockQuantizer {
 public:
  // No code may stand for more than `limit`, which the weight's own type could not hold.
  BlockQuantizer(const WeightFormat& format, float outer_scale, float limit)
      : format_(format),
        rounder_(format.codes),
        outer_scale_(outer_scale),
        limit_(limit),
        largest_scale_(ir::largest_of(format.scale).as_real()) {}

  const Attempt& best_for(std::span<const float> values) {
    const float extreme = std::ranges::max(values, {}, [](float x) { return std::abs(x); });
    for (size_t turn = 0; turn < format_.targets.size(); ++turn) {
      const double target = format_.targets[turn];
      attempt(values, (target < 0 ? extreme : std::abs(extreme)) / target / outer_scale_);
      if (turn == 0 || latest_.squared_error < best_.squared_error) std::swap(best_, latest_);
    }
    return best_;
  }

 private:
  void attempt(std::span<const float> values, double wanted_scale) {
    latest_.scale = ir::Scalar::real(std::min(wanted_scale, largest_scale_)).cast(format_.scale);
    const float scale = static_cast<float>(latest_.scale.as_real()) * outer_scale_;
    latest_.codes.resize(values.size());
    latest_.squared_error = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      int& code = latest_.codes[i] = rounder_.encode(scale == 0 ? 0 : values[i] / scale);
      if (std::abs(rounder_.decode(code) * scale) > limit_) [[unlikely]]
        code = rounder_.toward_zero(code);
      latest_.squared_error += square(rounder_.decode(code) * scale - values[i]);
    }
  }

  const WeightFormat& format_;
  Rounder rounder_;
  float outer_scale_;
  float limit_;
  double largest_scale_;
  Attempt best_;
  Attempt latest_;
};

// Quantizes the rows of one matrix that share their scales, and gives the squared error.
double quantize_band(BlockQuantizer quantizer, const ir::TensorView& weight, int64_t width,
                     const ir::TensorView& codes, const ir::TensorView& scales) {
  const int bits = bits_of(codes.type);
  const auto* source = reinterpret_cast<const float*>(weight.data);
  std::vector<float> values;
  double squared_error = 0;
  for (int64_t column = 0; column < weight.shape[1]; column += width) {
    const auto for_each_element = [&, end = std::min(column + width, weight.shape[1])](auto visit) {
      for (int64_t k = 0; k < weight.shape[0]; ++k) {
        for (int64_t n = column; n < end; ++n) visit(k, n);
      }
    };
    values.clear();
    for_each_element([&](int64_t k, int64_t n) { values.push_back(source[k * weight.strides[0] + n]); });
    const Attempt& best = quantizer.best_for(values);
    for_each_element([&, code = best.codes.data(), next = size_t{0}](int64_t k, int64_t n) mutable {
      const int64_t position = (k * codes.strides[0] + n) * bits;
      ir::write_code(codes.data + position / 8, static_cast<int>(position % 8), bits, code[next++]);
    });
    scales.set({column / width}, best.scale);
    squared_error += best.squared_error;
  }
  return squared_error;
}

// Fills in the codes and the scales, and gives the squared error.
double quantize_blocks(const ir::Tensor& weight, const WeightFormat& format, const BlockQuantizer& quantizer,
                       QuantizedWeight& result) {
  // Rows start on a byte, so that no two threads write to one.
  ir::Extents padded = weight.shape;
  padded.back() = round_up(padded.back(), 2);
  ir::Tensor& codes = result.parts.codes = ir::Tensor::allocate(format.codes, padded);
  codes.shape = weight.shape;

  const ir::Tensor& scales = result.parts.scale;
  const size_t k_axis = weight.rank() - 2;
  const ir::Extents bands = scales.shape.first(k_axis + 1);
  std::vector<double> errors(bands.product());
  for_each_band(std::ssize(errors), [&](int64_t position) {
    const ir::Extents index = ir::index_at(bands, position);
    const int64_t k = index.back() * format.block_size;
    const auto band_of = [&](const ir::TensorView& tensor) {
      return tensor.at(index.first(k_axis))
          .narrowed(0, k, std::min(format.block_size, weight.shape[k_axis] - k));
    };
    errors[position] = quantize_band(quantizer, band_of(weight), result.encoding.block.back(), band_of(codes),
                                     scales.at(index));
  });
  return std::accumulate(errors.begin(), errors.end(), 0.0);
}

// The same for a format that is only a narrower float.
double narrow(const ir::Tensor& weight, ElementType type, QuantizedWeight& result) {
  const double largest = ir::largest_of(type).as_real();
  result.parts.codes = ir::Tensor::allocate(type, weight.shape);
  result.parts.scale.set({}, ir::Scalar::real(1));
  double squared_error = 0;
  std::byte* code = result.parts.codes.data;
  for (const float value : floats_of(weight)) {
    ir::Scalar::real(std::clamp<double>(value, -largest, largest)).store(type, code);
    squared_error += square(ir::Scalar::load(type, code).as_real() - value);
    code += ir::bytes_of(type);
  }
  return squared_error;
}

}  // namespace

// The integers' scales are bfloat16, which has float32's range. Its precision is enough, since the codes
// are chosen after it is rounded. An E8M0 scale rounds up, so MXFP4's second target is the power below.
// HiFloat8 is at its most precise below 16.
std::span<const WeightFormat> weight_formats() {
  static const std::array<WeightFormat, 8> formats{{
      {"int8", kInt8, kBfloat16, 32, false, {127, 126, 125, 124}},
      {"int4", kInt4, kBfloat16, 32, false, {-8, -7.5, -7, -8.5}},
      {"mxfp4", kFloat4E2m1, kFloat8E8m0, 32, false, {6, 12}},
      {"nvfp4", kFloat4E2m1, kFloat8E4m3fn, 16, false, {6, 4, 6.5}},
      {"mxfp8", kFloat8E4m3fn, kFloat8E8m0, 32, false, {448}},
      {"fp8", kFloat8E4m3fn, kFloat32, 128, true, {448}},
      {"hifloat8", kHifloat8, kFloat32, 128, true, {15}},
      {"bf16", kBfloat16, kFloat32, ir::Encoding::kWhole, true, {}},
  }};
  return formats;
}

QuantizedWeight quantize(const ir::TensorView& weight, const WeightFormat& format, bool rotates) {
  const ir::Tensor exact = ir::Tensor{weight}.cast(kFloat32);
  if (rotates) rotate_columns(exact);
  double squared_norm = 0;
  float largest = 0;
  for (const float value : floats_of(exact)) {
    squared_norm += square(value);
    largest = std::max(largest, std::abs(value));
  }
  if (!std::isfinite(squared_norm))
    fail(ErrorKind::kInvalidModel, "its weight holds NaN or an infinity, and cannot be quantized");

  QuantizedWeight result{
      {true, ir::Axes(weight.rank(), format.targets.empty() ? ir::Encoding::kWhole : 1), weight.type}};
  ir::Axes& block = result.encoding.block;
  block[block.size() - 2] = format.block_size;
  if (format.has_square_blocks) block.back() = format.block_size;
  result.parts.scale =
      ir::Tensor::allocate(format.scale, ir::evaluate(ir::blocks_of(ir::shape_of(weight.shape), block), {}));

  // Scales of so little range are measured against the largest.
  float outer_scale = 1;
  if (format.scale == kFloat8E4m3fn) {
    const auto full_range =
        static_cast<float>(ir::largest_of(format.codes).as_real() * ir::largest_of(format.scale).as_real());
    outer_scale = std::max(largest / full_range, std::numeric_limits<float>::min());
    result.encoding.has_outer_scale = true;
    result.parts.outer_scale = ir::Tensor::scalar(kFloat32, ir::Scalar::real(outer_scale));
  }
  // A rotated weight is larger than the model's, but is never rounded to its type.
  const auto limit = static_cast<float>(ir::largest_of(rotates ? kFloat32 : weight.type).as_real());
  const double squared_error = format.targets.empty()
                                   ? narrow(exact, format.codes, result)
                                   : quantize_blocks(exact, format, {format, outer_scale, limit}, result);
  result.relative_error = squared_error == 0 ? 0 : std::sqrt(squared_error / squared_norm);
  return result;
}

}  // namespace tilefuse::passes
