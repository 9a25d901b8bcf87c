// Intel's matrix extensions: eight tile registers of 16 rows of 64 bytes, and a product of two into a third.
// They are spelled in assembly, so that the code around them needs no target of its own.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>

namespace tilefuse::cpu::amx {

inline constexpr int64_t kRows = 16;
inline constexpr int64_t kRowWords = 16;

#ifdef __x86_64__
// Tiles 0 to 3 hold sums, 4 and 5 rows of a, and 6 and 7 panels of b. The last four are `depth` words deep.
inline void configure(int64_t depth) {
  struct alignas(64) Configuration {
    uint8_t palette = 1;
    std::array<uint8_t, 15> reserved{};
    std::array<uint16_t, 16> row_bytes{};
    std::array<uint8_t, 16> rows{};
  };
  const auto words = static_cast<uint8_t>(depth);
  const auto bytes = static_cast<uint16_t>(4 * depth);
  const Configuration wanted{.row_bytes = {64, 64, 64, 64, bytes, bytes, 64, 64},
                             .rows = {16, 16, 16, 16, 16, 16, words, words}};
  // Loading one is slow, and another library on this thread may have loaded its own since the last call.
  Configuration current;
  asm volatile("sttilecfg %0" : "=m"(current));
  if (std::memcmp(&current, &wanted, sizeof wanted) != 0) asm volatile("ldtilecfg %0" : : "m"(wanted));
}

template <int kTile>
inline void load(const void* from, int64_t row_bytes) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(row_bytes), "i"(kTile) : "memory");
}

template <int kTile>
inline void store(void* to, int64_t row_bytes) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(row_bytes), "i"(kTile) : "memory");
}

template <int kTile>
inline void clear() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

// Adds the product of a's tile kRow and b's tile kPanel, of which one is signed, to their sums.
template <int kRow, int kPanel, bool kIsASigned>
inline void multiply() {
  if constexpr (kIsASigned) {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0"
                 :
                 : "i"(2 * kRow + kPanel), "i"(4 + kRow), "i"(6 + kPanel));
  } else {
    asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0"
                 :
                 : "i"(2 * kRow + kPanel), "i"(4 + kRow), "i"(6 + kPanel));
  }
}

// One step along k of a block of kBands x kPanels tiles of sums.
template <int kBands, int kPanels, bool kIsASigned>
inline void add_products(const void* upper, const void* lower, int64_t a_bytes, const void* left,
                         const void* right) {
  load<4>(upper, a_bytes);
  load<6>(left, 64);
  multiply<0, 0, kIsASigned>();
  if constexpr (kPanels == 2) {
    load<7>(right, 64);
    multiply<0, 1, kIsASigned>();
  }
  if constexpr (kBands == 2) {
    load<5>(lower, a_bytes);
    multiply<1, 0, kIsASigned>();
    if constexpr (kPanels == 2) multiply<1, 1, kIsASigned>();
  }
}

// Such a block's sums, as rows of two panels.
struct alignas(64) Sums {
  static constexpr int64_t kStride = 2 * kRowWords;

  template <int kBands, int kPanels>
  static void start() {
    clear<0>();
    if constexpr (kPanels == 2) clear<1>();
    if constexpr (kBands == 2) clear<2>();
    if constexpr (kBands == 2 && kPanels == 2) clear<3>();
  }

  template <int kBands, int kPanels>
  void take() {
    store<0>(words.data(), 4 * kStride);
    if constexpr (kPanels == 2) store<1>(&words[kRowWords], 4 * kStride);
    if constexpr (kBands == 2) store<2>(&words[kRows * kStride], 4 * kStride);
    if constexpr (kBands == 2 && kPanels == 2) store<3>(&words[kRows * kStride + kRowWords], 4 * kStride);
  }

  std::array<int32_t, 2 * kRows * kStride> words;
};
#endif

}  // namespace tilefuse::cpu::amx
