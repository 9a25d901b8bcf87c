#include "ir/sizes/size.h"

#include <cmath>
#include <random>

#include "ir/sizes/simplify.h"
#include "tests/testing.h"

namespace tilefuse::ir {
namespace {

class Sizes : public testing::Test {
 protected:
  const Size a = Size::symbol(0, "a");
  const Size b = Size::symbol(1, "b");
};

TEST_F(Sizes, EqualPolynomialsCompareEqual) {
  EXPECT_EQ((a + b) * (a - b), a * a - b * b);
  EXPECT_EQ(a + 3 - a, 3);
  EXPECT_EQ(min(a, min(b, 4)), min(min(4, a), b));
  EXPECT_NE(a, b);
  EXPECT_EQ(format_as(2 * a * b - min(a, 5) + 1), "2*a*b - min(5, a) + 1");
}

TEST_F(Sizes, DivisionCancelsWhatItCan) {
  EXPECT_EQ(floor_div(a * b * 384, b * a * 32), 12);
  EXPECT_EQ(floor_div(64 * a * (a + b), a + b), 64 * a);
  EXPECT_EQ(floor_div(4 * a + 7, 2), 2 * a + 3);
  EXPECT_EQ(floor_div(Size(-7), 2), -4);
}

TEST_F(Sizes, SymbolsAreAtLeastZero) {
  EXPECT_EQ(max(a, 0), a);
  EXPECT_EQ(min(a + 2, 1), 1);
  EXPECT_FALSE(always_at_most(1, a));
}

TEST_F(Sizes, BroadcastIsNotMax) {
  EXPECT_EQ(broadcast(a, b).evaluate(std::array<int64_t, 2>{0, 1}), 0);
  EXPECT_EQ(broadcast(a, b).evaluate(std::array<int64_t, 2>{1, 0}), 0);
  EXPECT_EQ(broadcast(broadcast(a, b), a), broadcast(b, a));
  EXPECT_EQ(broadcast(a, 1), a);
  EXPECT_EQ(broadcast(a, 7), 7);
  EXPECT_EQ(broadcast(min(a, 512), a), a);
}

TEST_F(Sizes, OverflowIsAnError) {
  EXPECT_TRUE(test::fails([&] { (a * a).evaluate(std::array<int64_t, 1>{int64_t{1} << 32}); },
                          ErrorKind::kOutOfMemory, {"overflows"}));
}

TEST_F(Sizes, AFormulaThatDoublesAtEachStepSharesItsParts) {
  const auto deep = [&] {
    Size size = a;
    for (int i = 0; i < 100'000; ++i) size = floor_div(size + min(size, b), 2) + 1;
    return size;
  };
  const Size size = deep();
  EXPECT_EQ(size, deep());
  EXPECT_LT(format_as(size).size(), 100);
  for (const auto& [first, second] : {std::pair(5, 1000), std::pair(5, 70'000), std::pair(900'000, 3)}) {
    int64_t expected = first;
    for (int i = 0; i < 100'000; ++i) expected = (expected + std::min<int64_t>(expected, second)) / 2 + 1;
    EXPECT_EQ(size.evaluate(std::array<int64_t, 2>{first, second}), expected);
  }
}

TEST_F(Sizes, ALargeProductIsNotMultipliedOut) {
  std::vector<Size> symbols;
  for (int i = 0; i < 1000; ++i) symbols.push_back(Size::symbol(i, "n"));
  const Size total = sum(symbols);
  EXPECT_EQ((total * total * total).evaluate(std::vector<int64_t>(1000, 2)), int64_t{2000} * 2000 * 2000);
  Size power = a;
  for (int i = 0; i < 40; ++i) power = power * power;
  EXPECT_EQ(power.evaluate(std::array<int64_t, 1>{1}), 1);
}

TEST_F(Sizes, SimplifyingUsesBoundsAndDivisibility) {
  const Size remainder = a - 7 * floor_div(a, 7);
  EXPECT_EQ(simplified_max(remainder, 0), remainder);
  EXPECT_EQ(simplified_min(remainder, 6), remainder);
  EXPECT_NE(simplified_min(remainder, 5), remainder);
  EXPECT_EQ(simplified_floor_div(remainder, 7), 0);
  EXPECT_EQ(simplified_min(a, 7 * floor_div(a + 6, 7)), a);
  EXPECT_EQ(simplified_max(max(a - 2, 0) - 2, 0), max(a - 4, 0));
  EXPECT_EQ(simplified_min(min(a, 3) + max(a - 3, 0), 9), min(a, 9));
}

TEST_F(Sizes, RandomFormulasEvaluateAsIntegersDoWithinTheirBounds) {
  std::mt19937 random(3);  // NOLINT(bugprone-random-generator-seed)
  for (int round = 0; round < 10000; ++round) {
    const std::array<int64_t, 2> values{static_cast<int64_t>(random() % 5),
                                        static_cast<int64_t>(random() % 9)};
    std::vector<std::pair<Size, int64_t>> pool{{a, values[0]}, {b, values[1]}, {1, 1}, {2, 2}, {-3, -3}};
    for (int i = 0; i < 7; ++i) {
      const auto [x, m] = pool[random() % pool.size()];
      const auto [y, n] = pool[random() % pool.size()];
      switch (random() % 10) {
        case 0: pool.emplace_back(x + y, m + n); break;
        case 1: pool.emplace_back(x - y, m - n); break;
        case 2: pool.emplace_back(x * y, m * n); break;
        case 3: pool.emplace_back(min(x, y), std::min(m, n)); break;
        case 4: pool.emplace_back(max(x, y), std::max(m, n)); break;
        case 5:
          if (n != 0)
            pool.emplace_back(floor_div(x, y), std::floor(static_cast<double>(m) / static_cast<double>(n)));
          break;
        case 6: pool.emplace_back(simplified_min(x, y), std::min(m, n)); break;
        case 7: pool.emplace_back(simplified_max(x, y), std::max(m, n)); break;
        case 8:
          if (n != 0)
            pool.emplace_back(simplified_floor_div(x, y),
                              std::floor(static_cast<double>(m) / static_cast<double>(n)));
          break;
        default:
          if (m == n || m == 1 || n == 1) pool.emplace_back(broadcast(x, y), m == 1 ? n : m);
      }
      ASSERT_TRUE(m <= n || !provably_at_most(x, y)) << format_as(x) << " and " << format_as(y);
      const auto& [size, expected] = pool.back();
      ASSERT_EQ(size.evaluate(values), expected)
          << format_as(size) << " from " << format_as(x) << " and " << format_as(y);
      ASSERT_LE(size.bounds().low, expected) << format_as(size);
      ASSERT_GE(size.bounds().high, expected) << format_as(size);
    }
  }
}

}  // namespace
}  // namespace tilefuse::ir
