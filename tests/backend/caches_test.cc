#include "backend/cpu/caches.h"

#include "tests/testing.h"

namespace tilefuse::test {
namespace {

TEST(Caches, ACoreGetsItsShareOfThoseThatHoldData) {
  struct Listed {
    std::string level, type, size, cores;
  };
  const std::array<Listed, 4> all{{{"1", "Instruction", "48K", "00000000,00000001"},
                                   {"1", "Data", "32K", "00000000,00000001"},
                                   {"2", "Unified", "2048K", "00000003,0000000a"},
                                   {"3", "Unified", "", "ffffffff,ffffffff"}}};
  const Folder folder;
  for (size_t index = 0; index < all.size(); ++index) {
    const auto write = [&](std::string_view name, const std::string& line) {
      if (!line.empty()) folder.write(fmt::format("cache/index{}/{}", index, name), line + "\n");
    };
    write("level", all[index].level);
    write("type", all[index].type);
    write("size", all[index].size);
    write("shared_cpu_map", all[index].cores);
  }
  EXPECT_EQ(cpu::listed_cache_bytes(folder / "cache", 1), 32 << 10);
  EXPECT_EQ(cpu::listed_cache_bytes(folder / "cache", 2), 512 << 10);
  EXPECT_EQ(cpu::listed_cache_bytes(folder / "cache", 3), std::nullopt);
  EXPECT_EQ(cpu::listed_cache_bytes(folder / "absent", 1), std::nullopt);
}

}  // namespace
}  // namespace tilefuse::test
