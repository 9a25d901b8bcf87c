// Hashes that are the same in every build and run, so that an order which follows from them is too.
#pragma once

#include <cstdint>
#include <string_view>

namespace tilefuse {

constexpr uint64_t hash_combine(uint64_t hash, uint64_t more) {
  hash = (hash ^ more) * 0x9E3779B97F4A7C15;
  return hash ^ (hash >> 29);
}

constexpr uint64_t hash_text(std::string_view text) {
  uint64_t hash = text.size() + 1;
  for (const char letter : text) hash = hash_combine(hash, static_cast<unsigned char>(letter));
  return hash;
}

}  // namespace tilefuse
