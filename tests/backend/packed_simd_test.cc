// The inner loops for quantized operands, against scalar C++. Like simd_test.cc, it can be built on its own.
#include <gtest/gtest.h>

#include <bit>
#include <cstring>
#include <random>
#include <vector>

#include "ir/element_type.h"
#include "tests/backend/guarded.h"
#include "tests/codes.h"

namespace tilefuse::cpu {
namespace {

using namespace test;
using enum ElementType;
using Codes = std::vector<int>;

int64_t whole_steps(int64_t depth) { return (depth + kStep - 1) / kStep * kStep; }

std::vector<CodeType> quad_types() {
  std::vector<CodeType> types(kIntegerProductTypes.begin(), kIntegerProductTypes.end());
  types.insert(types.end(), kOddWidthTypes.begin(), kOddWidthTypes.end());
  return types;
}

class PackedSimd : public testing::TestWithParam<const InstructionSet*> {
 protected:
  static const InstructionSet& simd() { return *GetParam(); }

  int below(int limit) { return static_cast<int>(random_() % limit); }

  Codes random_codes(int64_t size, CodeType codes) {
    Codes all(size);
    for (int& code : all) {
      do code = below(codes.count());
      while (!(std::abs(value_of_code(codes.type, code)) < 1000));
    }
    return all;
  }

  std::vector<float> normal(int64_t size) {
    std::vector<float> values(size);
    for (float& value : values) value = std::normal_distribution<float>()(random_);
    return values;
  }

  // Codes in the order [panels][depth][kPanel], as the packed layout for their type holds them.
  struct Packed {
    Packed(const Codes& all, CodeType codes, int64_t panels, int64_t depth)
        : panel_bytes(kPanel * (ir::has_integer_products(codes.type)
                                    ? 4 * QuadFormat::of(codes.type).words(depth)
                                    : whole_steps(depth))),
          bytes(panels * panel_bytes),
          view{bytes.data(), codes.type, panel_bytes} {
      for (int64_t panel = 0; panel < panels; ++panel) {
        const auto own = std::span(all).subspan(panel * depth * kPanel, depth * kPanel);
        std::byte* to = bytes.data() + panel * panel_bytes;
        if (ir::has_integer_products(codes.type)) {
          std::vector<float> numbers(own.begin(), own.end());
          numbers.resize((depth + 4 * kStep) * kPanel);
          simd().decoding.pack_quads(numbers.data(), depth, codes.type, reinterpret_cast<uint32_t*>(to));
        } else {
          for (const int code : own) *to++ = static_cast<std::byte>(code);
        }
      }
    }

    int64_t panel_bytes;
    Guarded<std::byte> bytes;
    PackedCodes view;
  };

 private:
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed)
};

TEST_P(PackedSimd, LoadsEveryCodeInEveryArrangement) {
  std::vector<CodeType> types = quad_types();
  types.insert(types.end(), kFloat8Types.begin(), kFloat8Types.end());
  constexpr int64_t kRows = 21, kColumns = 37;
  for (const CodeType codes : types) {
    for (const auto& [row_stride, column_stride] :
         {std::pair<int64_t, int64_t>{kColumns, 1}, {1, kRows}, {2 * kColumns, 2}}) {
      const int64_t count = (kRows - 1) * row_stride + (kColumns - 1) * column_stride + 1;
      const auto code_at = [&](int64_t i) {
        return static_cast<int>(i / column_stride * 7 + i % column_stride) % codes.count();
      };
      const Guarded<uint8_t> source((count * codes.stored_bits() + 7) / 8);
      for (int64_t i = 0; i < count; ++i)
        source[i * codes.stored_bits() / 8] |= codes.stored(code_at(i)) << (i * codes.stored_bits() % 8);
      Matrix matrix = source.matrix(codes.type, row_stride, column_stride);
      matrix.element_bits = codes.stored_bits();

      const Guarded<float> block(kRows * padded(kColumns), 99);
      simd().load(matrix, kRows, kColumns, block.data(), padded(kColumns));
      for (int64_t i = 0; i < kRows * padded(kColumns); ++i) {
        const int64_t row = i / padded(kColumns), column = i % padded(kColumns);
        const int code = code_at(row * row_stride + column * column_stride);
        ASSERT_PRED2(same_number, block[i], column < kColumns ? value_of_code(codes.type, code) : 0)
            << "type " << static_cast<int>(codes.type) << ", code " << code;
      }
    }
  }
}

TEST_P(PackedSimd, StoresBytesAsACastDoes) {
  std::vector<float> values{0, 1.9F, -1.9F, 127, -128, 255, 256, 300, -129, 1e10F, -1e10F, NAN};
  values.resize(kPanel);
  const Guarded<uint8_t> bytes(12);
  simd().store(values.data(), 0, 1, 12, bytes.matrix(kUint8, 0, 1));
  EXPECT_EQ(std::vector<int>(bytes.elements.begin(), bytes.elements.end()),
            (Codes{0, 1, 255, 127, 128, 255, 0, 44, 127, 0, 0, 0}));
}

TEST_P(PackedSimd, FewRowsGetTheBitsOfDecodingFirst) {
  std::vector<CodeType> types = quad_types();
  types.insert(types.end(), {{kFloat8E4m3fn, 8}, {kFloat8E5m2, 8}, {kHifloat8, 8}});
  constexpr int64_t kBlocks = 7;
  for (const CodeType codes : types) {
    const int64_t run = QuadFormat::of(codes.type).run();
    const int64_t depth = 19 * run, block_depth = 3 * run, first_block = 2 * run;
    for (int64_t turn = 0; turn < kFewRows * 5; ++turn) {
      const int64_t rows = 1 + turn % kFewRows, panels = 1 + turn / kFewRows, columns = panels * kPanel;
      const bool is_integer_type = ir::has_integer_products(codes.type) && codes.type != kFloat4E2m1;
      const bool has_zeros = is_integer_type && run == kStep && turn % 3 == 0;  // Odd widths have none.
      const int shared_zero = is_integer_type && !has_zeros ? 1 : 0;
      const Codes all = random_codes(depth * columns, codes);
      const std::vector<float> a = normal(rows * depth), scales = normal(kBlocks * columns),
                               zeros = normal(kBlocks * columns);

      std::vector<float> weights(all.size()), expected(rows * columns), actual(rows * columns);
      for (int64_t i = 0; i < std::ssize(all); ++i) {
        const int64_t block = (i / kPanel % depth + block_depth - first_block) / block_depth;
        const int64_t at = (i / kPanel / depth * kBlocks + block) * kPanel + i % kPanel;
        const float zero = has_zeros ? zeros[at] : static_cast<float>(shared_zero);
        weights[i] = (static_cast<float>(value_of_code(codes.type, all[i])) - zero) * scales[at];
      }
      Product product{rows,           panels,         depth,           a.data(), depth,
                      weights.data(), depth * kPanel, expected.data(), columns,  false};
      simd().floats.multiply(product);

      product.c = actual.data();
      const Scales parameters{{scales.data(), kBlocks * kPanel},
                              {has_zeros ? zeros.data() : nullptr, kBlocks * kPanel},
                              shared_zero,
                              kPanel,
                              block_depth,
                              first_block};
      simd().decoding.find_packed_multiply(codes.type, has_zeros)(
          product, Packed(all, codes, panels, depth).view, parameters);
      ASSERT_EQ(actual, expected) << "type " << static_cast<int>(codes.type) << ", " << rows << " x "
                                  << columns;
    }
  }
}

TEST_P(PackedSimd, OneRowOfMxfp4IsExactUnderEveryScaleThatItAccepts) {
  constexpr int64_t kPanels = 5, kColumns = kPanels * kPanel;
  Codes all(kStep * kColumns);
  for (int64_t column = 0; column < kColumns; ++column)
    all[(column / kPanel * kStep + column % 7) * kPanel + column % kPanel] = static_cast<int>(column % 16);
  const Packed packed(all, {kFloat4E2m1, 4}, kPanels, kStep);
  const std::vector<float> ones(kStep, 1);
  for (int code = 0; code < 256; ++code) {
    std::vector<float> drops(kPanel), c(kColumns);
    const std::vector<std::byte> scales(kPanel, static_cast<std::byte>(code));
    const bool is_accepted = simd().decoding.load_exponent_drops(scales.data(), kPanel, drops.data());
    ASSERT_EQ(is_accepted, code >= 2 && code <= 252) << code;
    if (!is_accepted) continue;
    simd().decoding.multiply_mxfp4_row({1, kPanels, kStep, ones.data(), 0, nullptr, 0, c.data(), 0, false},
                                       packed.view, {{drops.data(), 0}, {}, 0, kPanel, 32, 32});
    for (int column = 0; column < kColumns; ++column)
      ASSERT_EQ(c[column], std::ldexp(value_of_code(kFloat4E2m1, column % 16), code - 127)) << code;
  }
}

TEST_P(PackedSimd, IntegerProductsAreExactInEveryPartialTile) {
  for (const CodeType codes : quad_types()) {
    for (int64_t turn = 0; turn < int64_t{9} * 6 * 4; ++turn) {
      const int64_t rows = 1 + turn % 9, panels = 1 + turn / 9 % 6, columns = panels * kPanel;
      const int64_t group = std::array{32, 8, 24, codes.bits == 8 ? 72 : 32}[turn / 54],
                    depth = 65 + turn % 7;
      const int64_t groups = (depth + group - 1) / group;
      // Every other turn has only the codes that are likeliest to overflow a narrow sum.
      const bool is_extreme = turn % 2 == 0;
      Codes all = random_codes(depth * columns, codes);
      std::vector<float> a(rows * depth);
      for (size_t i = 0; i < a.size(); ++i)
        a[i] = static_cast<float>(!is_extreme ? below(256) - 128 : i / depth % 2 == 0 ? -128 : 127);
      for (size_t i = 0; is_extreme && i < all.size(); ++i)
        all[i] = std::array{0, codes.count() / 2 - 1, codes.count() / 2, codes.count() - 1}[i % 4];
      const int zero =
          codes.type == kFloat4E2m1 ? 0 : static_cast<int>(value_of_code(codes.type, below(codes.count())));

      const int64_t row_bytes = groups * simd().integers.group_bytes(group, codes.type);
      const Guarded<std::byte> encoded(rows * row_bytes);
      for (int64_t row = 0; row < rows; ++row)
        simd().integers.encode_row(&a[row * depth], depth, {group, codes.type, zero, false},
                                   &encoded[row * row_bytes]);
      const Packed packed(all, codes, panels, depth);
      const std::vector<float> scale(kPanel, 0.25);
      const Guarded<float> c(rows * columns, 3);
      IntegerProduct product{.rows = rows,
                             .panels = panels,
                             .depth = whole_steps(depth),
                             .group = group,
                             .a = encoded.data(),
                             .a_stride = row_bytes,
                             .b = packed.view,
                             .scales = {{scale.data(), 0}, {}, zero, kPanel, 1000 * group, 1000 * group},
                             .c = c.data(),
                             .c_stride = columns};
      const Guarded<std::byte> widened(columns * product.depth);
      const bool must_widen = QuadFormat::of(codes.type).run() > kStep;
      if (must_widen || (codes.bits < 8 && turn % 3 == 0)) {
        for (int64_t panel = 0; panel < panels; ++panel) {
          simd().integers.widen_quads({packed.view.data + panel * packed.panel_bytes, codes.type},
                                      product.depth, &widened[panel * kPanel * product.depth]);
        }
        product.b = {widened.data(), codes.type, kPanel * product.depth};
        product.is_b_widened = true;
      }
      simd().integers.multiply(product);

      for (int64_t i = 0; i < rows * columns; ++i) {
        const int64_t column = i % columns;
        double sum = 0;
        for (int64_t k = 0; k < depth; ++k) {
          sum += a[i / columns * depth + k] *
                 (value_of_code(codes.type, all[(column / kPanel * depth + k) * kPanel + column % kPanel]) -
                  zero);
        }
        ASSERT_EQ(c[i], 3 + sum / 4) << "type " << static_cast<int>(codes.type) << ", turn " << turn << " at "
                                     << i;
      }
    }
  }
}

TEST_P(PackedSimd, OneRowStreamsScalesOfEveryType) {
  struct ScaleType {
    ElementType type;
    int bytes, bias, mantissa_bits;
  };
  constexpr std::array<ScaleType, 4> kScaleTypes{
      {{kFloat32, 4, 127, 23}, {kFloat16, 2, 15, 10}, {kBfloat16, 2, 127, 7}, {kFloat8E8m0, 1, 127, 0}}};
  constexpr int64_t kPanels = 3, kColumns = kPanels * kPanel, kGroups = 5, kDepth = kGroups * kUsualGroup;
  for (const CodeType codes : quad_types()) {
    for (const ScaleType scale : kScaleTypes) {
      const Codes all = random_codes(kDepth * kColumns, codes);
      const int zero = codes.type == kFloat4E2m1 ? 0 : 1;
      std::vector<float> a(kDepth);
      for (float& value : a) value = static_cast<float>(below(256) - 128);
      const Guarded<std::byte> encoded(kGroups * simd().integers.group_bytes(kUsualGroup, codes.type));
      simd().integers.encode_row(a.data(), kDepth, {kUsualGroup, codes.type, zero, false}, encoded.data());

      // Powers of two keep every sum exact.
      std::vector<int> exponents(kGroups * kColumns);
      const Guarded<std::byte> scales(std::ssize(exponents) * scale.bytes);
      for (int64_t i = 0; i < std::ssize(exponents); ++i) {
        exponents[i] = below(4) - 2;
        const int32_t bits = (scale.bias + exponents[i]) << scale.mantissa_bits;
        std::memcpy(&scales[i * scale.bytes], &bits, scale.bytes);
      }

      const Packed packed(all, codes, kPanels, kDepth);
      const Guarded<float> c(kColumns, 3);
      const IntegerProduct product{.rows = 1,
                                   .panels = kPanels,
                                   .depth = kDepth,
                                   .group = kUsualGroup,
                                   .a = encoded.data(),
                                   .a_stride = 0,
                                   .b = packed.view,
                                   .scales = {},
                                   .c = c.data(),
                                   .c_stride = 0};
      simd().integers.find_row_stream(codes.type, scale.type)(
          product, {scales.data(), scale.type, kGroups * kPanel * scale.bytes});

      for (int64_t column = 0; column < kColumns; ++column) {
        const int64_t panel = column / kPanel, lane = column % kPanel;
        double sum = 3;
        for (int64_t k = 0; k < kDepth; ++k) {
          const double weight = value_of_code(codes.type, all[(panel * kDepth + k) * kPanel + lane]) - zero;
          sum += a[k] * std::ldexp(weight, exponents[(panel * kGroups + k / kUsualGroup) * kPanel + lane]);
        }
        ASSERT_EQ(c[column], sum) << "codes " << static_cast<int>(codes.type) << ", scales "
                                  << static_cast<int>(scale.type) << ", column " << column;
      }
    }
  }
}

TEST_P(PackedSimd, EachGroupOfARowIsRoundedByItsOwnLargestValue) {
  for (const int64_t group : {8, 24, 32, 128}) {
    for (int64_t groups = 1; groups <= 35; ++groups) {
      // Each group is whole numbers up to 127, times a power of two of its own from all of float32's range.
      const int64_t depth = groups * group - below(static_cast<int>(group));
      const Guarded<float> row(depth);
      std::vector<float> units(groups);
      std::vector<int> sums(groups);
      for (float& unit : units) unit = std::ldexp(1.0F, below(270) - 149);
      for (int64_t k = 0; k < depth; ++k) {
        const int code = k % group == 0 ? -127 : below(255) - 127;
        row[k] = static_cast<float>(code) * units[k / group];
        sums[k / group] += code;
      }
      const int64_t stride = simd().integers.group_bytes(group, ElementType::kInt8);
      const Guarded<std::byte> encoded(groups * stride);
      simd().integers.encode_row(row.data(), depth, {group, ElementType::kInt8, 0, true}, encoded.data());
      for (int64_t i = 0; i < groups; ++i) {
        const auto& header = *reinterpret_cast<const GroupHeader*>(&encoded[i * stride]);
        ASSERT_EQ(header.scale, units[i]) << "group " << i << " of " << groups << ", each of " << group;
        ASSERT_EQ(header.sum, sums[i]) << "group " << i << " of " << groups << ", each of " << group;
      }
    }
  }
}

TEST_P(PackedSimd, RotatesWholeBlocksByHadamardsMatrix) {
  constexpr int64_t kDepth = 75;
  const Guarded<float> row(kDepth), rotated(kDepth);
  for (float& value : row.elements) value = static_cast<float>(below(2001) - 1000);
  simd().integers.rotate_row(row.data(), kDepth, rotated.data());
  for (unsigned i = 0; i < kDepth; ++i) {
    float sum = 0;
    for (unsigned j = 0; j < 32 && i < 64; ++j)
      sum += row[i / 32 * 32 + j] * (std::popcount(i & j) % 2 == 0 ? 1.0F : -1.0F);
    EXPECT_EQ(rotated[i], i < 64 ? sum / 32 : row[i]) << i;
  }
}

INSTANTIATE_TEST_SUITE_P(EachInstructionSet, PackedSimd,
                         testing::Range(supported_instruction_sets().data(),
                                        std::to_address(supported_instruction_sets().end())),
                         [](const auto& test) { return std::string(test.param->name); });

}  // namespace
}  // namespace tilefuse::cpu
