#pragma once

#include <span>

#include "backend/cpu/simd/instruction_set.h"
#include "tests/guarded_memory.h"

namespace tilefuse::cpu {

// Elements that end at a page which may not be touched.
template <class T>
class Guarded {
 public:
  explicit Guarded(int64_t count, T fill = {})
      : memory_(test::allocate_guarded(count * sizeof(T), alignof(T))) {
    elements = {reinterpret_cast<T*>(memory_.get()), static_cast<size_t>(count)};
    for (T& element : elements) element = fill;
  }

  T* data() const { return elements.data(); }
  T& operator[](int64_t i) const { return elements[i]; }
  Matrix matrix(ElementType type, int64_t row_stride, int64_t column_stride) const {
    return {reinterpret_cast<std::byte*>(data()), type, 8 * sizeof(T), row_stride, column_stride};
  }

  std::span<T> elements;

 private:
  std::shared_ptr<std::byte> memory_;
};

}  // namespace tilefuse::cpu
