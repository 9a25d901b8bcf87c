#include "backend/cpu/collectives/chunks.h"

#include "tests/testing.h"

namespace tilefuse::test {
namespace {

TEST(Chunks, CoverEachElementOnceAndKnowWhichHoldsIt) {
  const std::vector<ir::Extents> shapes{{1, 1},       {1, 130},   {3, 1000}, {500, 3},
                                        {1, 7, 5, 2}, {4, 9, 17}, {2, 0}};
  for (const ir::Extents& shape : shapes) {
    for (const int64_t turns : {1, 2, 5, 256}) {
      const cpu::Chunks chunks(shape, turns);
      std::vector<int64_t> marks(shape.product(), -1);
      const ir::TensorView whole = ir::TensorView::dense(ElementType::kInt64, shape, marks.data());
      int64_t covered = 0;
      for (int64_t chunk = 0; chunk < chunks.count(); ++chunk) {
        const ir::TensorView part = chunks.of(whole, chunk);
        EXPECT_LE(part.count(), chunks.largest());
        covered += part.count();
        ir::for_each_index(part.shape,
                           [&](const ir::Extents& index) { part.set(index, ir::Scalar::integer(chunk)); });
      }
      EXPECT_EQ(covered, shape.product());
      for (int64_t position = 0; position < covered; ++position)
        ASSERT_EQ(chunks.holding(position), marks[position]);
    }
  }
}

TEST(Chunks, AreAsManyAsAskedForWhereTheyFit) {
  EXPECT_EQ(cpu::Chunks({1, 130}, 5).count(), 5);
  EXPECT_EQ(cpu::Chunks({1, 130}, 20).count(), 9);  // Its panels.
  EXPECT_EQ(cpu::Chunks({500, 3}, 256).count(), 256);
}

}  // namespace
}  // namespace tilefuse::test
