#include "passes/quantization/quantizer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/error.h"
#include "support/mapped_files.h"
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
double quantize_band(BlockQuantizer& quantizer, const ir::TensorView& weight, int64_t width,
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

// Fills in the codes and the scales of a dense matrix, and gives the squared error.
double quantize_blocks(const ir::Tensor& weight, int64_t depth, int64_t width, BlockQuantizer quantizer,
                       const ir::TensorView& codes, const ir::TensorView& scales) {
  double squared_error = 0;
  for (int64_t k = 0; k < weight.shape[0]; k += depth) {
    const int64_t rows = std::min(depth, weight.shape[0] - k);
    squared_error += quantize_band(quantizer, weight.narrowed(0, k, rows), width, codes.narrowed(0, k, rows),
                                   scales.at({k / depth}));
  }
  return squared_error;
}

// The same for a format that is only a narrower float.
double narrow(const ir::Tensor& weight, const ir::TensorView& codes) {
  const double largest = ir::largest_of(codes.type).as_real();
  double squared_error = 0;
  for (int64_t k = 0; k < weight.shape[0]; ++k) {
    std::byte* code = codes.at({k}).data;
    for (const float value : floats_of(weight).subspan(k * weight.shape[1], weight.shape[1])) {
      ir::Scalar::real(std::clamp<double>(value, -largest, largest)).store(codes.type, code);
      squared_error += square(ir::Scalar::load(codes.type, code).as_real() - value);
      code += ir::bytes_of(codes.type);
    }
  }
  return squared_error;
}

// A weight, some columns of one matrix at a time.
class Strips {
 public:
  Strips(std::span<const ir::TensorView> matrices, int64_t unit, bool rotates)
      : matrices_(matrices), width_(round_up(kWidth, unit)), rotates_(rotates) {}

  int64_t count() const { return std::ssize(matrices_) * per_matrix(); }
  int64_t matrix(int64_t strip) const { return strip / per_matrix(); }
  int64_t first_column(int64_t strip) const { return strip % per_matrix() * width_; }

  ir::Tensor values(int64_t strip) const {
    const ir::TensorView& own = matrices_[matrix(strip)];
    const int64_t first = first_column(strip);
    ir::Tensor exact =
        ir::Tensor{own.narrowed(1, first, std::min(width_, own.shape[1] - first))}.cast(kFloat32);
    if (rotates_) rotate_columns(exact, 1);
    return exact;
  }

  float largest() const {
    std::vector<float> each(count());
    parallel_for(count(), [&](int64_t strip) {
      const ir::Tensor exact = values(strip);
      for (const float value : floats_of(exact)) each[strip] = std::max(each[strip], std::abs(value));
    });
    return std::ranges::max(each);
  }

 private:
  static constexpr int64_t kWidth = 64;

  int64_t per_matrix() const { return ceil_div(matrices_.front().shape[1], width_); }

  std::span<const ir::TensorView> matrices_;
  int64_t width_;
  bool rotates_;
};

// Scales of so little range are measured against the largest.
bool needs_outer_scale(const WeightFormat& format) { return format.scale == kFloat8E4m3fn; }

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

  if (needs_outer_scale(format)) {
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

std::vector<ir::TensorView> matrices_in(const ir::TensorView& weight) {
  std::vector<ir::TensorView> matrices;
  ir::for_each_index(weight.shape.first(weight.rank() - 2),
                     [&](const ir::Extents& index) { matrices.push_back(weight.at(index)); });
  return matrices;
}

QuantizedWeight round_to_nearest(const ir::TensorView& weight, const WeightFormat& format, bool rotates) {
  return round_to_nearest(matrices_in(weight), weight.shape, format, rotates);
}

QuantizedWeight round_to_nearest(std::span<const ir::TensorView> matrices, const ir::Extents& shape,
                                 const WeightFormat& format, bool rotates) {
  const int64_t block_width = format.has_square_blocks ? std::max<int64_t>(format.block_size, 1) : 1;
  const Strips strips(matrices, 2 * block_width, rotates);
  QuantizedWeight result =
      QuantizedWeight::allocate(shape, format, needs_outer_scale(format) ? strips.largest() : 0);
  result.is_rotated = rotates;
  if (format.targets.empty()) result.parts.scale.set({}, ir::Scalar::real(1));
  // A rotated weight is larger than the model's, but is never rounded to its type.
  const auto limit = static_cast<float>(ir::largest_of(rotates ? kFloat32 : matrices.front().type).as_real());

  std::vector<double> norms(strips.count());
  std::vector<double> errors(strips.count());
  parallel_for(strips.count(), [&](int64_t strip) {
    const ir::Tensor exact = strips.values(strip);
    double norm = 0;
    for (const float value : floats_of(exact)) norm += square(value);
    if (!std::isfinite(norm))
      fail(ErrorKind::kInvalidModel, "its weight holds NaN or an infinity, and cannot be quantized");
    norms[strip] = norm;
    note_copied_weight(ir::byte_count(matrices.front().type, exact.shape));
    const ir::Extents matrix = ir::index_at(shape.first(shape.size() - 2), strips.matrix(strip));
    const int64_t first = strips.first_column(strip);
    const ir::TensorView codes = result.parts.codes.at(matrix).narrowed(1, first, exact.shape[1]);
    errors[strip] = format.targets.empty()
                        ? narrow(exact, codes)
                        : quantize_blocks(exact, format.block_size, block_width,
                                          {format, result.outer_scale(), limit}, codes,
                                          result.parts.scale.at(matrix).narrowed(
                                              1, first / block_width, ceil_div(exact.shape[1], block_width)));
  });
  const double squared_error = std::accumulate(errors.begin(), errors.end(), 0.0);
  result.relative_error =
      squared_error == 0 ? 0 : std::sqrt(squared_error / std::accumulate(norms.begin(), norms.end(), 0.0));
  return result;
}

}  // namespace tilefuse::passes
