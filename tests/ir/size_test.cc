#include "ir/size.h"

#include <cmath>
#include <random>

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

TEST_F(Sizes, OverflowAndRunawayFormulasAreErrors) {
  EXPECT_TRUE(test::fails([&] { (a * a).evaluate(std::array<int64_t, 1>{int64_t{1} << 32}); },
                          ErrorKind::kOutOfMemory, {"overflows"}));
  EXPECT_TRUE(test::fails(
      [&] {
        Size size = a;
        for (int i = 0; i < 64; ++i) size = floor_div(size * size, b);
      },
      ErrorKind::kUnsupported, {"formula"}));
}

TEST_F(Sizes, RandomFormulasEvaluateAsIntegersDoWithinTheirBounds) {
  std::mt19937 random(3);  // NOLINT(bugprone-random-generator-seed)
  for (int round = 0; round < 3000; ++round) {
    const std::array<int64_t, 2> values{static_cast<int64_t>(random() % 5),
                                        static_cast<int64_t>(random() % 9)};
    std::vector<std::pair<Size, int64_t>> pool{{a, values[0]}, {b, values[1]}, {1, 1}, {2, 2}, {-3, -3}};
    for (int i = 0; i < 5; ++i) {
      const auto [x, m] = pool[random() % pool.size()];
      const auto [y, n] = pool[random() % pool.size()];
      switch (random() % 7) {
        case 0: pool.emplace_back(x + y, m + n); break;
        case 1: pool.emplace_back(x - y, m - n); break;
        case 2: pool.emplace_back(x * y, m * n); break;
        case 3: pool.emplace_back(min(x, y), std::min(m, n)); break;
        case 4: pool.emplace_back(max(x, y), std::max(m, n)); break;
        case 5:
          if (n != 0)
            pool.emplace_back(floor_div(x, y), std::floor(static_cast<double>(m) / static_cast<double>(n)));
          break;
        default:
          if (m == n || m == 1 || n == 1) pool.emplace_back(broadcast(x, y), m == 1 ? n : m);
      }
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
