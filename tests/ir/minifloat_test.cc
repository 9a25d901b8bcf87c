#include "ir/minifloat.h"

#include <gtest/gtest.h>

#include <set>

#include "tests/codes.h"

namespace tilefuse::test {
namespace {

using enum ElementType;

double rounded(ElementType type, double value) {
  return value_of_code(type, ir::minifloat_of(type)->encode(value));
}

TEST(Minifloat, RoundsToTheNearestValueWithItsOwnRuleForTies) {
  for (const auto& [type, bits] : {CodeType{kFloat4E2m1, 4},
                                   {kFloat8E4m3fn, 8},
                                   {kFloat8E4m3fnuz, 8},
                                   {kFloat8E5m2, 8},
                                   {kFloat8E5m2fnuz, 8},
                                   {kHifloat8, 8}}) {
    std::set<std::pair<double, int>> ladder;
    for (int code = 0; code < 1 << bits; ++code) {
      const double value = value_of_code(type, code);
      ASSERT_PRED2(same_number, ir::minifloat_of(type)->decode(code), value) << name_of(type) << " " << code;
      if (std::isfinite(value) && !std::signbit(value)) ladder.emplace(value, code);
    }
    for (auto low = ladder.begin(), high = std::next(low); high != ladder.end(); ++low, ++high) {
      const double middle = (low->first + high->first) / 2;
      const double tie = type == kHifloat8 || high->second % 2 == 0 ? high->first : low->first;
      for (const double sign : {1, -1}) {
        EXPECT_EQ(rounded(type, sign * high->first), sign * high->first);
        EXPECT_EQ(rounded(type, sign * std::nextafter(middle, 0)), sign * low->first);
        EXPECT_EQ(rounded(type, sign * std::nextafter(middle, INFINITY)), sign * high->first);
        EXPECT_EQ(rounded(type, sign * middle), sign * tie) << name_of(type) << " " << middle;
      }
    }
  }
}

TEST(Minifloat, OverflowsAsEachFormatSays) {
  EXPECT_EQ(rounded(kFloat4E2m1, -INFINITY), -6);
  EXPECT_EQ(rounded(kFloat8E4m3fn, 464), 448);
  EXPECT_TRUE(std::isnan(rounded(kFloat8E4m3fn, 465)));
  EXPECT_EQ(rounded(kFloat8E5m2, 61439), 57344);
  EXPECT_EQ(rounded(kFloat8E5m2, -61440), -INFINITY);
  EXPECT_TRUE(std::isnan(rounded(kFloat8E4m3fnuz, -248)));
  EXPECT_EQ(rounded(kHifloat8, 40959), 32768);
  EXPECT_EQ(rounded(kHifloat8, 40960), INFINITY);
  EXPECT_EQ(ir::minifloat_of(kHifloat8)->encode(-1e-30), 0);
}

TEST(Minifloat, E8m0RoundsUpAndSaturates) {
  EXPECT_EQ(rounded(kFloat8E8m0, 4), 4);
  EXPECT_EQ(rounded(kFloat8E8m0, 4.001), 8);
  EXPECT_EQ(rounded(kFloat8E8m0, 0), 0x1p-127);
  EXPECT_EQ(rounded(kFloat8E8m0, 0x1.8p127), 0x1p127);
  EXPECT_TRUE(std::isnan(rounded(kFloat8E8m0, INFINITY)));
}

}  // namespace
}  // namespace tilefuse::test
