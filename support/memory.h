#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

namespace tilefuse {

// A cache line, and the widest vector.
inline constexpr int64_t kAlignment = 64;

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

// Uninitialised memory on a kAlignment boundary. Throws kOutOfMemory.
std::shared_ptr<std::byte> allocate_bytes(int64_t size);

// Zeroed memory that is committed lazily, in small pages, as it is written. Throws kOutOfMemory.
std::shared_ptr<std::byte> reserve_pages(int64_t size);

// Bytes that stay valid while any copy of this lives, whether they are on the heap or in a mapped file.
struct SharedBytes {
  std::shared_ptr<const void> owner;
  std::span<const std::byte> bytes;

  std::string_view text() const { return {reinterpret_cast<const char*>(bytes.data()), bytes.size()}; }
  SharedBytes slice(size_t offset, size_t size) const { return {owner, bytes.subspan(offset, size)}; }
};

// Memory that only grows, so that repeated runs stop allocating.
class GrowingBuffer {
 public:
  // Makes room for `size` bytes. Growing discards the contents.
  std::byte* reserve(int64_t size) { return reserve(size, allocate_bytes); }
  std::byte* reserve(int64_t size, const auto& allocate) {
    if (size > capacity_ || !memory_) {
      memory_.reset();  // First, so that the old and the new block never coexist.
      memory_ = allocate(size);
      capacity_ = size;
    }
    return memory_.get();
  }

 private:
  std::shared_ptr<std::byte> memory_;
  int64_t capacity_ = 0;
};

}  // namespace tilefuse
