#include "backend/cpu/caches.h"

#include "tests/testing.h"

namespace tilefuse::test {
namespace {

TEST(Caches, ACoreGetsItsShareOfThoseThatHoldData) {
  struct Listed {
    std::string name, level, type, size, cores;
  };
  const std::array<Listed, 4> all{{{"index0", "1", "Instruction", "48K", "00000000,00000001"},
                                   {"index1", "1", "Data", "32K", "00000000,00000001"},
                                   {"index2", "2", "Unified", "2048K", "00000003,0000000a"},
                                   {"index3", "3", "Unified", "", "ffffffff,ffffffff"}}};
  const Folder folder;
  for (const Listed& cache : all) {
    const auto write = [&](const std::string& name, const std::string& line) {
      if (!line.empty()) folder.write(std::filesystem::path("cache") / cache.name / name, line + "\n");
    };
    write("level", cache.level);
    write("type", cache.type);
    write("size", cache.size);
    write("shared_cpu_map", cache.cores);
  }
  EXPECT_EQ(cpu::listed_cache_bytes(folder / "cache", 1), 32 << 10);
  EXPECT_EQ(cpu::listed_cache_bytes(folder / "cache", 2), 512 << 10);
  EXPECT_EQ(cpu::listed_cache_bytes(folder / "cache", 3), std::nullopt);
  EXPECT_EQ(cpu::listed_cache_bytes(folder / "absent", 1), std::nullopt);
}

}  // namespace
}  // namespace tilefuse::test
