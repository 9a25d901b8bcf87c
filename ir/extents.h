#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>

namespace tilefuse::ir {

inline constexpr size_t kMaxRank = 12;

// Throws kUnsupported above kMaxRank.
void check_rank(size_t rank);

// One number for each axis of a tensor: sizes, strides or an index. It never allocates.
class Extents {
 public:
  Extents() = default;
  Extents(std::initializer_list<int64_t> values) : Extents(std::span(values)) {}
  explicit Extents(std::span<const int64_t> values) : size_(values.size()) {
    if (size_ > kMaxRank) check_rank(size_);
    std::ranges::copy(values, begin());
  }
  static Extents zeros(size_t rank) {
    Extents result;
    result.resize(rank);
    return result;
  }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  int64_t* begin() { return values_.data(); }
  int64_t* end() { return begin() + size_; }
  const int64_t* begin() const { return values_.data(); }
  const int64_t* end() const { return begin() + size_; }
  int64_t& operator[](size_t axis) { return values_[axis]; }
  int64_t operator[](size_t axis) const { return values_[axis]; }
  int64_t& back() { return values_[size_ - 1]; }
  int64_t back() const { return values_[size_ - 1]; }

  void resize(size_t rank) {
    if (rank > kMaxRank) check_rank(rank);
    while (size_ < rank) values_[size_++] = 0;
    size_ = rank;
  }
  void push_back(int64_t value) {
    resize(size_ + 1);
    back() = value;
  }
  Extents first(size_t count) const { return Extents(std::span(*this).first(count)); }

  int64_t product() const {
    uint64_t product = 1;  // Unsigned, since the axes before a 0 may overflow.
    for (const int64_t value : *this) product *= value;
    return static_cast<int64_t>(product);
  }

  friend bool operator==(const Extents& a, const Extents& b) { return std::ranges::equal(a, b); }

 private:
  std::array<int64_t, kMaxRank> values_{};
  size_t size_ = 0;
};

// Calls `visit(index)` for every index of `shape`, in row-major order.
template <class Visit>
void for_each_index(const Extents& shape, const Visit& visit) {
  Extents index = Extents::zeros(shape.size());
  for (int64_t remaining = shape.product(); remaining > 0; --remaining) {
    visit(static_cast<const Extents&>(index));
    for (size_t axis = shape.size(); axis-- > 0;) {
      if (++index[axis] < shape[axis]) break;
      index[axis] = 0;
    }
  }
}

// The index of the element at `position` in row-major order.
inline Extents index_at(const Extents& shape, int64_t position) {
  Extents index = Extents::zeros(shape.size());
  for (size_t axis = shape.size(); axis-- > 0 && position > 0; position /= shape[axis]) {
    index[axis] = position % shape[axis];
  }
  return index;
}

}  // namespace tilefuse::ir
