#include "passes/quantization/quantizer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/error.h"
#include "support/parallel.h"

namespace tilefuse::passes {
namespace {

using enum ElementType;

double square(double x) { return x * x; }

std::span<float> floats_of(const ir::Tensor& dense) {
  return {reinterpret_cast<float*>(dense.data), static_cast<size_t>(dense.count())};
}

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
  const ir::Tensor& codes = result.parts.codes;
  const ir::Tensor& scales = result.parts.scale;
  const size_t k_axis = weight.rank() - 2;
  const ir::Extents bands = scales.shape.first(k_axis + 1);
  std::vector<double> errors(bands.product());
  parallel_for(std::ssize(errors), [&](int64_t position) {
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

QuantizedWeight QuantizedWeight::allocate(const ir::Extents& shape, const WeightFormat& format,
                                          float largest) {
  QuantizedWeight result{format.name,
                         {true, ir::Axes(shape.size(), format.targets.empty() ? ir::Encoding::kWhole : 1)}};
  ir::Axes& block = result.encoding.block;
  block[block.size() - 2] = format.block_size;
  if (format.has_square_blocks) block.back() = format.block_size;
  result.parts.scale =
      ir::Tensor::allocate(format.scale, ir::evaluate(ir::blocks_of(ir::shape_of(shape), block), {}));

  ir::Extents padded = shape;
  if (ir::is_sub_byte(format.codes)) padded.back() = round_up(padded.back(), 2);
  result.parts.codes = ir::Tensor::allocate(format.codes, padded);
  result.parts.codes.shape = shape;

  // Scales of so little range are measured against the largest.
  if (format.scale == kFloat8E4m3fn) {
    const auto full_range =
        static_cast<float>(ir::largest_of(format.codes).as_real() * ir::largest_of(format.scale).as_real());
    result.encoding.has_outer_scale = true;
    result.parts.outer_scale = ir::Tensor::scalar(
        kFloat32, ir::Scalar::real(std::max(largest / full_range, std::numeric_limits<float>::min())));
  }
  return result;
}

float QuantizedWeight::outer_scale() const {
  return encoding.has_outer_scale ? static_cast<float>(parts.outer_scale.get({}).as_real()) : 1;
}

int64_t QuantizedWeight::bytes() const {
  int64_t total = 0;
  for (const ir::Tensor& part : encoding.inputs(parts))
    total += ceil_div(part.count() * ir::value_bits_of(part.type), 8);
  return total;
}

void rotate_columns(const ir::TensorView& dense, float factor) {
  const int64_t depth = dense.shape[dense.rank() - 2];
  const int64_t columns = dense.shape.back();
  for (int64_t first = 0; first < dense.count(); first += depth * columns) {
    parallel_for(depth / ir::kRotationBlock, [&](int64_t band) {
      float* rows = reinterpret_cast<float*>(dense.data) + first + band * ir::kRotationBlock * columns;
      const int64_t count = ir::kRotationBlock * columns;
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) rows[i] *= factor;
      // A butterfly pairs whole runs of rows.
      for (int64_t run = columns; run < count; run *= 2) {
        for (float* low = rows; low < rows + count; low += 2 * run) {
#pragma omp simd
          for (int64_t i = 0; i < run; ++i) {
            const float difference = low[i] - low[i + run];
            low[i] += low[i + run];
            low[i + run] = difference;
          }
        }
      }
    });
  }
}

QuantizedWeight round_to_nearest(const ir::TensorView& weight, const WeightFormat& format, bool rotates) {
  const ir::Tensor exact = ir::Tensor{weight}.cast(kFloat32);
  if (rotates) rotate_columns(exact, 1);
  double squared_norm = 0;
  float largest = 0;
  for (const float value : floats_of(exact)) {
    squared_norm += square(value);
    largest = std::max(largest, std::abs(value));
  }
  if (!std::isfinite(squared_norm))
    fail(ErrorKind::kInvalidModel, "its weight holds NaN or an infinity, and cannot be quantized");

  QuantizedWeight result = QuantizedWeight::allocate(weight.shape, format, largest);
  result.is_rotated = rotates;
  // A rotated weight is larger than the model's, but is never rounded to its type.
  const auto limit = static_cast<float>(ir::largest_of(rotates ? kFloat32 : weight.type).as_real());
  const double squared_error =
      format.targets.empty() ? narrow(exact, format.codes, result)
                             : quantize_blocks(exact, format, {format, result.outer_scale(), limit}, result);
  result.relative_error = squared_error == 0 ? 0 : std::sqrt(squared_error / squared_norm);
  return result;
}

}  // namespace tilefuse::passes
