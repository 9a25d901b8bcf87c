#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "ir/extents.h"
#include "ir/scalar.h"
#include "support/memory.h"

namespace tilefuse::ir {

// More than any address space holds, and small enough that sums of sizes cannot overflow.
inline constexpr int64_t kMaxTensorBytes = int64_t{1} << 47;

// The bytes of a dense tensor. Throws for a negative size, or above kMaxTensorBytes.
int64_t byte_count(ElementType type, const Extents& shape);

Extents row_major_strides(const Extents& shape);
// The shape that two compatible shapes broadcast to.
Extents broadcast_extents(const Extents& a, const Extents& b);

// Elements that belong to someone else. Strides count elements, and may be zero or negative.
struct TensorView {
  ElementType type = ElementType::kFloat32;
  Extents shape;
  Extents strides;
  std::byte* data = nullptr;
  int bit = 0;  // Where the first element starts in its byte, if it has fewer than 8 bits.

  static TensorView dense(ElementType type, const Extents& shape, const void* data);

  size_t rank() const { return shape.size(); }
  int64_t count() const { return shape.product(); }
  bool is_dense() const;

  // An index may cover only the leading axes; the rest are then 0.
  int64_t offset_of(const Extents& index) const {
    int64_t offset = 0;
    for (size_t axis = 0; axis < index.size(); ++axis) offset += index[axis] * strides[axis];
    return offset;
  }
  // The same view, starting `offset` elements further on.
  TensorView moved(int64_t offset) const;
  // What is left at one index of the leading axes.
  TensorView at(const Extents& index) const;
  Scalar get(const Extents& index) const {
    const int64_t bits = bit + offset_of(index) * bits_of(type);
    return Scalar::load(type, data + (bits >> 3), static_cast<int>(bits & 7));
  }
  void set(const Extents& index, Scalar value) const {
    const int64_t bits = bit + offset_of(index) * bits_of(type);
    value.store(type, data + (bits >> 3), static_cast<int>(bits & 7));
  }

  // NumPy's broadcasting, by strides of zero. The shapes must be compatible.
  TensorView broadcast_to(const Extents& target) const;
  TensorView narrowed(size_t axis, int64_t start, int64_t size) const;
  TensorView transposed(std::span<const int64_t> permutation) const;
};

// The elements along a view's last axis, for loops that should not pay for an index at each.
class Row {
 public:
  Row() = default;
  Row(const TensorView& view, const Extents& index)
      : type_(view.type),
        bits_(bits_of(type_)),
        data_(view.data),
        start_(view.bit + view.offset_of(index) * bits_),
        step_(view.strides.back() * bits_) {}

  Scalar get(int64_t i) const { return Scalar::load(type_, byte(i), bit(i)); }
  void set(int64_t i, Scalar value) const { value.store(type_, byte(i), bit(i)); }
  // Casts if the types differ.
  void copy_to(const Row& to, int64_t count) const;

 private:
  std::byte* byte(int64_t i) const { return data_ + ((start_ + i * step_) >> 3); }
  int bit(int64_t i) const { return static_cast<int>((start_ + i * step_) & 7); }
  bool is_contiguous() const { return step_ == bits_ && bit(0) == 0; }

  ElementType type_ = ElementType::kFloat32;
  int bits_ = 0;
  std::byte* data_ = nullptr;
  int64_t start_ = 0;  // This and the step count bits.
  int64_t step_ = 0;
};

// Zeroes the last byte of a dense tensor, if its elements leave part of that byte unused.
void clear_padding(const TensorView& tensor);

// Copies between views of one shape, casting if their types differ.
void copy_elements(const TensorView& from, const TensorView& to);

// Whether two matrices have the same type, shape and bits, whatever their strides.
bool are_same_matrix(const TensorView& a, const TensorView& b);

// Rewrites views of one shape to the fewest axes that visit the same elements in the same order, but
// leaves the last `kept_axes` alone. At least `min_rank` axes remain, padded in front with sizes of 1.
void coalesce_axes(std::span<TensorView> views, size_t kept_axes, size_t min_rank);

// A view that keeps its elements alive.
struct Tensor : TensorView {
  std::shared_ptr<const void> owner;

  static Tensor allocate(ElementType type, const Extents& shape);
  static Tensor scalar(ElementType type, Scalar value);
  static Tensor of_integers(std::span<const int64_t> values);
  // Shares `bytes`, which must be exactly the tensor's, unless they are misaligned.
  static Tensor from_bytes(ElementType type, const Extents& shape, const SharedBytes& bytes);

  Tensor cast(ElementType target) const;
  // The elements in row-major order, shared where they already are.
  SharedBytes dense_bytes() const;
};

}  // namespace tilefuse::ir
