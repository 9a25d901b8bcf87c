#pragma once

#include <sys/mman.h>

#include <span>

#include "backend/cpu/simd/primitives.h"

namespace tilefuse::cpu {

// Elements that end at a page which may not be touched.
template <class T>
class Guarded {
 public:
  explicit Guarded(int64_t count, T fill = {}) : bytes_((count * sizeof(T) / kPage + 2) * kPage) {
    mapping_ = static_cast<std::byte*>(
        mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(mapping_ + bytes_ - kPage, kPage, PROT_NONE);
    elements = {reinterpret_cast<T*>(mapping_ + bytes_ - kPage) - count, static_cast<size_t>(count)};
    for (T& element : elements) element = fill;
  }
  Guarded(const Guarded&) = delete;
  Guarded& operator=(const Guarded&) = delete;
  ~Guarded() { munmap(mapping_, bytes_); }

  T* data() const { return elements.data(); }
  T& operator[](int64_t i) const { return elements[i]; }
  Matrix matrix(ElementType type, int64_t row_stride, int64_t column_stride) const {
    return {reinterpret_cast<std::byte*>(data()), type, 8 * sizeof(T), row_stride, column_stride};
  }

  std::span<T> elements;

 private:
  static constexpr size_t kPage = 1 << 16;

  size_t bytes_;
  std::byte* mapping_;
};

}  // namespace tilefuse::cpu
