// The inner loops on each instruction set, against scalar C++. This file needs only the inner loops
// and GoogleTest, so that it can also be built for another architecture.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>
#include <random>
#include <vector>

#include "tests/backend/guarded.h"
#include "tests/codes.h"

namespace tilefuse::cpu {
namespace {

using ir::Function;
using test::same_number;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

float from_float16(int bits) {
  const int exponent = bits >> 10 & 31;
  const int mantissa = bits & 1023;
  const double finite =
      exponent == 0 ? std::ldexp(mantissa, -24) : std::ldexp(1024 + mantissa, exponent - 25);
  const float magnitude = exponent < 31 ? static_cast<float>(finite) : mantissa == 0 ? kInfinity : kNan;
  return bits >> 15 ? -magnitude : magnitude;
}

float from_bfloat16(int bits) { return std::bit_cast<float>(static_cast<uint32_t>(bits) << 16); }

class Simd : public testing::TestWithParam<const InstructionSet*> {
 protected:
  static const InstructionSet& simd() { return *GetParam(); }

  int random_below(int end) { return static_cast<int>(random_() % end); }

  // Small whole numbers, whose products and sums are exact in any order.
  void fill_with_integers(std::span<float> values) {
    for (float& value : values) value = static_cast<float>(random_below(17) - 8);
  }

  std::vector<float> normal(int64_t count, float mean = 0) {
    std::normal_distribution<float> distribution(mean);
    std::vector<float> values(padded(count));
    for (int64_t i = 0; i < count; ++i) values[i] = distribution(random_);
    return values;
  }

  static std::vector<float> run_loop(Function function, const std::vector<float>& x,
                                     const std::vector<float>& y = {}) {
    std::vector<float> out(x.size());
    simd().find_loop(function, ElementType::kFloat32)(Lanes::of(x.data(), 0), Lanes::of(y.data(), 0), {}, 1,
                                                      std::ssize(x), out.data(), 0);
    return out;
  }

 private:
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed)
};

TEST_P(Simd, MultipliesByTheKeysAndValuesOfACache) {
  constexpr int64_t kPanels = 7, kPositions = kPanels * kPanel, kFirst = 19, kEnd = kPositions - 3;
  for (const ElementType type : {ElementType::kFloat32, ElementType::kFloat16}) {
    for (int64_t rows = 1; rows <= 13; ++rows) {
      const int64_t length = (1 + rows * 4 % 5) * kPanel, panel_size = length * kPanel;
      const Guarded<float> a(rows * kPositions), b(kPanels * panel_size);
      fill_with_integers(a.elements);
      fill_with_integers(b.elements);
      const Guarded<uint8_t> stored(kPanels * panel_size * bits_of(type) / 8);
      const Matrix panels{reinterpret_cast<std::byte*>(stored.data()), type, bits_of(type), panel_size, 1};
      CachedChunk chunk{type, length, kPanel};
      for (int64_t panel = 0; panel < kPanels; ++panel) {  // In reverse order.
        simd().store(b.data() + panel * panel_size, 0, 1, panel_size, panels.at(kPanels - 1 - panel, 0));
        chunk.panels[panel] = chunk.upcoming[panel] = panels.at(kPanels - 1 - panel, 0).data;
      }

      const Guarded<float> scores(rows * kPositions, kNan);
      simd().floats.multiply_keys(
          {rows, {a.data(), kPositions}, chunk, kFirst, kEnd, scores.data(), kPositions});
      for (int64_t i = 0; i < rows * kPositions; ++i) {
        const int64_t position = i % kPositions;
        float sum = 0;
        for (int64_t k = 0; k < length; ++k)
          sum += a[i - position + k] * b[position / kPanel * panel_size + k * kPanel + position % kPanel];
        ASSERT_TRUE(position < kPanel ? std::isnan(scores[i]) : scores[i] == sum)
            << rows << " rows, at " << i;
      }

      chunk.row_stride = length;
      const Guarded<float> sums(rows * length, 1);
      for (const auto& [first, end] : {std::pair<int64_t, int64_t>{kFirst, 21}, {21, kEnd}})
        simd().floats.multiply_values({rows, {a.data(), kPositions}, chunk, first, end, sums.data(), length});
      for (int64_t i = 0; i < rows * length; ++i) {
        float sum = 1;
        for (int64_t position = kFirst; position < kEnd; ++position)
          sum += a[i / length * kPositions + position] * b[position * length + i % length];
        ASSERT_EQ(sums[i], sum) << rows << " x " << length;
      }
    }
  }
}

TEST_P(Simd, MultipliesInt16ByTheCodesOfACacheExactly) {
  constexpr int64_t kPanels = 7, kPositions = kPanels * kPanel, kFirst = 19, kEnd = kPositions - 3;
  for (int64_t rows = 1; rows <= 13; ++rows) {
    const int64_t length = (1 + rows * 4 % 5) * kPanel, panel_size = length * kPanel;
    const Guarded<int16_t> a(rows * kPositions);
    const Guarded<int8_t> b(kPanels * panel_size);
    // The sums stay under 2^24, so that floats hold them.
    for (int16_t& code : a.elements) code = static_cast<int16_t>(random_below(2048) - 1024);
    for (int8_t& code : b.elements) code = static_cast<int8_t>(random_below(256));
    const Guarded<float> row_scales(rows), key_scales(kPositions);
    for (const std::span<float> scales : {row_scales.elements, key_scales.elements})
      for (float& scale : scales) scale = std::ldexp(1.0F, random_below(5));
    const Int16Rows left{a.data(), kPositions, row_scales.data()};
    CachedChunk chunk{ElementType::kInt8, length, kPanel};
    for (int64_t panel = 0; panel < kPanels; ++panel)
      chunk.panels[panel] = chunk.upcoming[panel] =
          reinterpret_cast<std::byte*>(b.data() + panel * panel_size);

    const Guarded<float> scores(rows * kPositions, kNan);
    simd().int16.multiply_keys({rows, left, chunk, kFirst, kEnd, scores.data(), kPositions},
                               key_scales.data());
    for (int64_t i = 0; i < rows * kPositions; ++i) {
      const int64_t position = i % kPositions;
      int sum = 0;
      for (int64_t k = 0; k < length; ++k)
        sum += a[i - position + k] * b[position / kPanel * panel_size + k * kPanel + position % kPanel];
      const float score = static_cast<float>(sum) * row_scales[i / kPositions] * key_scales[position];
      ASSERT_TRUE(position < kPanel ? std::isnan(scores[i]) : scores[i] == score)
          << rows << " rows, at " << i;
    }

    chunk.row_stride = length;
    const Guarded<float> sums(rows * length, 16);
    simd().int16.multiply_values({rows, left, chunk, kFirst, kEnd, sums.data(), length});
    for (int64_t i = 0; i < rows * length; ++i) {
      int sum = 0;
      for (int64_t position = kPanel; position < kPositions; ++position)
        sum += a[i / length * kPositions + position] * b[position * length + i % length];
      ASSERT_EQ(sums[i], 16 + static_cast<float>(sum) * row_scales[i / length]) << rows << " rows, at " << i;
    }
  }
}

TEST_P(Simd, RoundsRowsToAsMuchOfInt16AsTheirSumsAllow) {
  for (const auto& [columns, most] : {std::pair<int64_t, int>{16, 32767}, {512, 32767}, {1024, 16383}}) {
    for (const float magnitude : {1e-25F, 1.0F, 1e30F}) {
      std::vector<float> row = normal(columns);
      for (float& value : row) value *= magnitude;
      const Guarded<int16_t> codes(columns);
      float scale = 0;
      simd().int16.round_rows(row.data(), 0, 1, columns, {codes.data(), 0, &scale});
      EXPECT_EQ(std::abs(std::ranges::max(codes.elements, {}, [](int code) { return std::abs(code); })),
                most);
      for (int64_t i = 0; i < columns; ++i)
        ASSERT_NEAR(codes[i], row[i] / scale, 0.51) << columns << ", at " << i;

      for (const float odd : {kNan, kInfinity, -kInfinity}) {
        row[3] = odd;
        simd().int16.round_rows(row.data(), 0, 1, columns, {codes.data(), 0, &scale});
        EXPECT_TRUE(std::isnan(scale)) << odd;
      }
    }
  }
}

TEST_P(Simd, MultipliesEveryPartialTile) {
  for (int64_t rows = 1; rows <= 13; ++rows) {
    for (int64_t panels = 1; panels <= 9; ++panels) {
      for (const int64_t depth : {0, 1, 3, 4, 5, 14, 128, 131}) {
        const int64_t columns = panels * kPanel;
        const bool accumulate = (rows + depth) % 2 == 0;
        const Guarded<float> a(rows * depth), b(columns * depth), c(rows * columns, accumulate ? 3 : kNan);
        fill_with_integers(a.elements);
        fill_with_integers(b.elements);
        simd().floats.multiply(
            {rows, panels, depth, a.data(), depth, b.data(), depth * kPanel, c.data(), columns, accumulate});
        for (int64_t i = 0; i < rows * columns; ++i) {
          const int64_t column = i % columns;
          float expected = accumulate ? 3 : 0;
          for (int64_t k = 0; k < depth; ++k) {
            expected +=
                a[i / columns * depth + k] * b[(column / kPanel * depth + k) * kPanel + column % kPanel];
          }
          ASSERT_EQ(c[i], expected) << rows << " x " << columns << " x " << depth << " at " << i;
        }
      }
    }
  }
}

TEST_P(Simd, ALongSumLosesLittleToRounding) {
  // Added one by one in float32, these come to 409.62.
  constexpr int64_t kDepth = 4096;
  const std::vector<float> a(kDepth, 1), b(kDepth * kPanel, 0.1F);
  std::vector<float> c(kPanel);
  simd().floats.multiply({1, 1, kDepth, a.data(), kDepth, b.data(), 0, c.data(), kPanel, false});
  EXPECT_NEAR(c[0], 409.6, 0.001);
}

TEST_P(Simd, LoadsAndStoresEveryWidthInEveryArrangement) {
  for (const int64_t rows : {1, 3, 4, 9}) {
    for (int64_t columns = 1; columns <= 35; ++columns) {
      for (const auto& [row_stride, column_stride] :
           {std::pair<int64_t, int64_t>{columns, 1}, {1, rows}, {2 * columns, 2}}) {
        const int64_t count = (rows - 1) * row_stride + (columns - 1) * column_stride + 1;
        const int64_t stride = padded(columns);
        const Guarded<float> source(count), block(rows * stride, kNan), target(count, 99);
        fill_with_integers(source.elements);
        simd().load(source.matrix(ElementType::kFloat32, row_stride, column_stride), rows, columns,
                    block.data(), stride);
        simd().store(block.data(), stride, rows, columns,
                     target.matrix(ElementType::kFloat32, row_stride, column_stride));
        for (int64_t i = 0; i < rows * stride; ++i) {
          ASSERT_EQ(block[i],
                    i % stride < columns ? source[i / stride * row_stride + i % stride * column_stride] : 0);
        }
        for (int64_t i = 0; i < count; ++i)
          ASSERT_EQ(target[i], row_stride == 2 * columns && column_stride == 2 && i % 2 ? 99 : source[i]);
      }
    }
  }
}

TEST_P(Simd, ConvertsEveryHalfPrecisionValue) {
  constexpr int64_t kCodes = 1 << 16;
  for (const auto& [type, decode] :
       {std::pair{ElementType::kFloat16, &from_float16}, {ElementType::kBfloat16, &from_bfloat16}}) {
    const Guarded<uint16_t> codes(kCodes), again(kCodes);
    const Guarded<float> values(kCodes);
    for (int code = 0; code < kCodes; ++code) codes[code] = code;
    simd().load(codes.matrix(type, 0, 1), 1, kCodes, values.data(), 0);
    simd().store(values.data(), 0, 1, kCodes, again.matrix(type, 0, 1));
    for (int code = 0; code < kCodes; ++code) {
      ASSERT_TRUE(same_number(values[code], decode(code))) << code;
      ASSERT_TRUE(same_number(decode(again[code]), decode(code))) << code;
    }

    // Halfway between two neighbours, the even one wins; past the largest value comes infinity.
    const int largest = type == ElementType::kFloat16 ? 0x7BFF : 0x7F7F;
    for (int code = 0; code < largest; ++code)
      values[code] = decode(code) + (decode(code + 1) - decode(code)) / 2;
    values[largest] = std::numeric_limits<float>::max();
    simd().store(values.data(), 0, 1, largest + 1, again.matrix(type, 0, 1));
    for (int code = 0; code <= largest; ++code) ASSERT_EQ(again[code], code + code % 2) << code;
  }
}

TEST_P(Simd, LoadsIntegersAndStoresBools) {
  const Guarded<int64_t> wide(19, -(int64_t{1} << 40));
  const Guarded<uint8_t> bytes(19, 200);
  std::vector<float> block(32);
  simd().load(wide.matrix(ElementType::kInt64, 0, 1), 1, 19, block.data(), 0);
  EXPECT_EQ(block[18], -0x1p40F);
  simd().load(bytes.matrix(ElementType::kUint8, 0, 1), 1, 19, block.data(), 0);
  EXPECT_EQ(block[18], 200);
  simd().load(bytes.matrix(ElementType::kBool, 0, 1), 1, 19, block.data(), 0);
  block[7] = 0;
  simd().store(block.data(), 0, 1, 19, bytes.matrix(ElementType::kBool, 0, 1));
  for (int i = 0; i < 19; ++i) EXPECT_EQ(bytes[i], i == 7 ? 0 : 1);
}

TEST_P(Simd, TranscendentalsHoldOverAllOfFloat32) {
  struct Case {
    Function function;
    double (*exact)(double);
    double relative;
    double absolute;  // Times |x|, for the functions that multiply by x.
  };
  const std::vector<Case> cases{
      {Function::kExp, [](double x) { return std::exp(x); }, 3e-7, 0},
      {Function::kExpm1, [](double x) { return std::expm1(x); }, 5e-7, 0},
      {Function::kLog, [](double x) { return std::log(x); }, 3e-7, 0},
      {Function::kSin, [](double x) { return std::sin(x); }, 3e-7, 0},
      {Function::kCos, [](double x) { return std::cos(x); }, 3e-7, 0},
      {Function::kSoftplus, [](double x) { return x > 40 ? x : std::log1p(std::exp(x)); }, 5e-7, 0},
      {Function::kErf, [](double x) { return std::erf(x); }, 5e-7, 0},
      {Function::kTanh, [](double x) { return std::tanh(x); }, 5e-7, 0},
      {Function::kSigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }, 4e-7, 0},
      {Function::kSilu, [](double x) { return x * (1 / (1 + std::exp(-x))); }, 5e-7, 2e-38},
      {Function::kGelu, [](double x) { return 0.5 * x * (1 + std::erf(x / std::numbers::sqrt2)); }, 1e-7,
       2.5e-7},
      {Function::kGeluTanh,
       [](double x) { return 0.5 * x * (1 + std::tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))); },
       3e-7, 1e-7},
  };
  std::vector<float> x{kInfinity, -kInfinity, kNan, 0, -0.0F};
  for (uint64_t bits = 0; bits < uint64_t{1} << 32; bits += 65'537)
    x.push_back(std::bit_cast<float>(static_cast<uint32_t>(bits)));
  for (int i = -11'000; i < 11'000; ++i) x.push_back(static_cast<float>(i) / 101);
  x.resize(padded(std::ssize(x)));

  for (const Case& one : cases) {
    const std::vector<float> out = run_loop(one.function, x);
    for (size_t i = 0; i < x.size(); ++i) {
      const double exact = one.exact(x[i]);
      if (same_number(out[i], static_cast<float>(exact))) continue;
      ASSERT_TRUE(std::isfinite(x[i]))
          << static_cast<int>(one.function) << " of " << x[i] << " is " << out[i];
      ASSERT_LE(std::abs(out[i] - exact),
                one.relative * std::abs(exact) + one.absolute * std::abs(x[i]) + 2e-38)
          << static_cast<int>(one.function) << " of " << x[i];
    }
  }
}

TEST_P(Simd, ExactFunctionsKeepNanAndInfinity) {
  const std::vector<std::pair<Function, float (*)(float, float)>> cases{
      {Function::kAdd, [](float x, float y) { return x + y; }},
      {Function::kSub, [](float x, float y) { return x - y; }},
      {Function::kMul, [](float x, float y) { return x * y; }},
      {Function::kDiv, [](float x, float y) { return x / y; }},
      {Function::kMin, [](float x, float y) { return std::isunordered(x, y) ? kNan : std::fmin(x, y); }},
      {Function::kMax, [](float x, float y) { return std::isunordered(x, y) ? kNan : std::fmax(x, y); }},
      {Function::kNeg, [](float x, float) { return -x; }},
      {Function::kAbs, [](float x, float) { return std::abs(x); }},
      {Function::kFloor, [](float x, float) { return std::floor(x); }},
      {Function::kCeil, [](float x, float) { return std::ceil(x); }},
      {Function::kRound, [](float x, float) { return std::nearbyint(x); }},
      {Function::kSqrt, [](float x, float) { return std::sqrt(x); }},
      {Function::kLeakyRelu, [](float x, float y) { return x < 0 ? x * y : x; }},
      {Function::kEqual, [](float x, float y) -> float { return x == y; }},
      {Function::kLess, [](float x, float y) -> float { return x < y; }},
      {Function::kLessOrEqual, [](float x, float y) -> float { return x <= y; }},
      {Function::kIsNan, [](float x, float) -> float { return std::isnan(x); }},
  };
  const std::vector<float> values{kNan, kInfinity, -kInfinity, 0,      -0.0F, 1,     -1,      0.5,
                                  -0.5, 2.5,       -3.5,       1e-40F, 3e38F, -3e9F, 8388609, 0.3F};
  std::vector<float> x, y;
  for (const float first : values) {
    x.insert(x.end(), values.size(), first);
    y.insert(y.end(), values.begin(), values.end());
  }
  for (const auto& [function, exact] : cases) {
    const std::vector<float> out = run_loop(function, x, y);
    for (size_t i = 0; i < x.size(); ++i) {
      ASSERT_TRUE(same_number(out[i], exact(x[i], y[i])))
          << static_cast<int>(function) << " of " << x[i] << ", " << y[i];
    }
  }
}

TEST_P(Simd, FoldsEveryLengthAndKeepsNan) {
  const auto fold = [](Function function, const Guarded<float>& row, float identity) {
    return simd().find_fold(function)(row.data(), std::ssize(row.elements), identity);
  };
  for (int64_t count = 1; count <= 150; ++count) {
    const Guarded<float> row(count);
    fill_with_integers(row.elements);
    EXPECT_EQ(fold(Function::kAdd, row, 0), std::reduce(row.elements.begin(), row.elements.end())) << count;
    EXPECT_EQ(fold(Function::kMin, row, kInfinity), std::ranges::min(row.elements)) << count;
    EXPECT_EQ(fold(Function::kMax, row, -kInfinity), std::ranges::max(row.elements)) << count;

    std::ranges::fill(row.elements, -1);
    EXPECT_EQ(fold(Function::kMul, row, 1), count % 2 == 0 ? 1 : -1) << count;
    row[count * count / 151] = kNan;
    EXPECT_TRUE(std::isnan(fold(Function::kMin, row, kInfinity))) << count;
    EXPECT_TRUE(std::isnan(fold(Function::kMax, row, -kInfinity))) << count;
  }
}

TEST_P(Simd, SoftmaxHoldsForEveryLength) {
  constexpr int64_t kRows = 3;
  for (int64_t columns = 1; columns <= 70; ++columns) {
    const Guarded<float> from(kRows * columns), to(kRows * columns);
    std::ranges::copy_n(normal(kRows * columns).begin(), kRows * columns, from.elements.begin());
    simd().softmax({kRows, columns, from.data(), columns, to.data(), columns});

    for (int64_t first = 0; first < kRows * columns; first += columns) {
      double total = 0;
      for (int64_t i = first; i < first + columns; ++i) total += std::exp(double{from[i]});
      for (int64_t i = first; i < first + columns; ++i)
        ASSERT_NEAR(to[i], std::exp(double{from[i]}) / total, 2e-7);
    }
  }
}

TEST_P(Simd, ExponentiatesFromAnEarlierMaximumAndSparesMaskedRows) {
  std::array<float, 6> rows{1, 2, 1, 2, -kInfinity, -kInfinity};
  std::array<float, 3> largest{-kInfinity, 3, -kInfinity};
  std::array<float, 3> totals{};
  simd().exponentiate(RowBlock::in_place(3, 2, rows.data(), 2), largest.data(), totals.data());
  EXPECT_EQ(largest, (std::array<float, 3>{2, 3, -kInfinity}));
  const std::array<double, 6> expected{std::exp(-1.0), 1, std::exp(-2.0), std::exp(-1.0), 0, 0};
  for (size_t i = 0; i < rows.size(); ++i) EXPECT_NEAR(rows[i], expected[i], 2e-7);
  for (size_t i = 0; i < totals.size(); ++i)
    EXPECT_NEAR(totals[i], expected[2 * i] + expected[2 * i + 1], 2e-7);
}

TEST_P(Simd, NormalizesEveryLengthWithoutCancellation) {
  for (int64_t columns = 8; columns <= 70; ++columns) {
    for (const bool centered : {false, true}) {
      // In float32, the mean of the squares less the square of this mean would be off by about 0.1.
      const std::vector<float> original = normal(columns, 1000);
      const Guarded<float> row(columns);
      simd().normalize({1, columns, original.data(), 0, row.data(), 0}, 0.25F, centered);

      double mean = 0, variance = 0;
      for (int64_t i = 0; centered && i < columns; ++i) mean += original[i] / static_cast<double>(columns);
      for (int64_t i = 0; i < columns; ++i)
        variance += std::pow(original[i] - mean, 2) / static_cast<double>(columns);
      for (int64_t i = 0; i < columns; ++i) {
        ASSERT_NEAR(row[i], (original[i] - mean) / std::sqrt(variance + 0.25), centered ? 3e-4 : 5e-7);
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(EachInstructionSet, Simd,
                         testing::Range(supported_instruction_sets().data(),
                                        std::to_address(supported_instruction_sets().end())),
                         [](const auto& test) { return std::string(test.param->name); });

}  // namespace
}  // namespace tilefuse::cpu
