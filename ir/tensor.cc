#include "ir/tensor.h"

#include <cstring>

#include "support/error.h"
#include "support/text.h"

namespace tilefuse::ir {
namespace {

template <size_t kBytes>
void copy_strided(const std::byte* from, int64_t from_stride, std::byte* to, int64_t to_stride,
                  int64_t count) {
  constexpr auto kStep = static_cast<int64_t>(kBytes);
  for (int64_t i = 0; i < count; ++i)
    std::memcpy(to + i * to_stride * kStep, from + i * from_stride * kStep, kBytes);
}

}  // namespace

void Row::copy_to(const Row& to, int64_t count) const {
  if (type_ != to.type_) {
    for (int64_t i = 0; i < count; ++i) to.set(i, get(i));
    return;
  }
  int64_t done = 0;
  if (is_contiguous() && to.is_contiguous()) {
    std::memcpy(to.byte(0), byte(0), count * bits_ / 8);
    done = count * bits_ / 8 * 8 / bits_;
  } else if (bits_ >= 8) {
    constexpr std::array kByWidth{copy_strided<1>, copy_strided<2>, copy_strided<4>, copy_strided<8>};
    return kByWidth[__builtin_ctz(bits_ / 8)](byte(0), step_ / bits_, to.byte(0), to.step_ / bits_, count);
  }
  for (int64_t i = done; i < count; ++i)
    write_code(to.byte(i), to.bit(i), bits_, read_code(byte(i), bit(i), bits_));
}

void check_rank(size_t rank) {
  if (rank > kMaxRank) fail(ErrorKind::kUnsupported, "a tensor has {} axes; the limit is {}", rank, kMaxRank);
}

int64_t byte_count(ElementType type, const Extents& shape) {
  // Empty tensors are held to the limit too, since their other axes still make up strides.
  int64_t bytes = bytes_of(type);
  for (const int64_t size : shape) {
    if (size < 0) fail(ErrorKind::kInvalidArgument, "the shape {} has a negative size", format_list(shape));
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes) || bytes > kMaxTensorBytes) {
      fail(ErrorKind::kOutOfMemory, "a tensor of {}{} is too large; the limit is 2^47 bytes", type,
           format_list(shape));
    }
  }
  return bytes_of(type, shape.product());
}

Extents row_major_strides(const Extents& shape) {
  Extents strides = shape;
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) strides[axis] = stride;
  return strides;
}

Extents broadcast_extents(const Extents& a, const Extents& b) {
  if (a.size() < b.size()) return broadcast_extents(b, a);
  Extents result = a;
  int64_t* tail = result.end() - b.size();
  std::transform(b.begin(), b.end(), tail, tail, [](int64_t x, int64_t y) { return x == 1 ? y : x; });
  return result;
}

TensorView TensorView::dense(ElementType type, const Extents& shape, const void* data) {
  return {type, shape, row_major_strides(shape), static_cast<std::byte*>(const_cast<void*>(data))};
}

bool TensorView::is_dense() const {
  int64_t stride = 1;
  for (size_t axis = rank(); axis-- > 0; stride *= shape[axis]) {
    if (shape[axis] != 1 && strides[axis] != stride) return count() == 0;
  }
  return true;
}

TensorView TensorView::moved(int64_t offset) const {
  const int64_t bits = bit + offset * bits_of(type);
  // A report works with views that have no memory.
  return {type, shape, strides, data ? data + (bits >> 3) : nullptr, static_cast<int>(bits & 7)};
}

TensorView TensorView::at(const Extents& index) const {
  TensorView result = moved(offset_of(index));
  result.shape = Extents(std::span(shape).subspan(index.size()));
  result.strides = Extents(std::span(strides).subspan(index.size()));
  return result;
}

TensorView TensorView::broadcast_to(const Extents& target) const {
  TensorView result{type, target, Extents::zeros(target.size()), data, bit};
  const size_t added = target.size() - rank();
  for (size_t axis = 0; axis < rank(); ++axis) {
    if (shape[axis] != 1) result.strides[added + axis] = strides[axis];
  }
  return result;
}

TensorView TensorView::narrowed(size_t axis, int64_t start, int64_t size) const {
  TensorView result = moved(start * strides[axis]);
  result.shape[axis] = size;
  return result;
}

TensorView TensorView::transposed(std::span<const int64_t> permutation) const {
  TensorView result = *this;
  for (size_t axis = 0; axis < rank(); ++axis) {
    result.shape[axis] = shape[permutation[axis]];
    result.strides[axis] = strides[permutation[axis]];
  }
  return result;
}

void clear_padding(const TensorView& tensor) {
  const int64_t bits = tensor.count() * bits_of(tensor.type);
  if (bits % 8 != 0) tensor.data[bits / 8] = std::byte{0};
}

void copy_elements(const TensorView& from, const TensorView& to) {
  if (from.count() == 0) return;
  std::array views{from, to};
  coalesce_axes(views, 0, 1);
  const auto& [source, target] = views;
  for_each_index(source.shape.first(source.rank() - 1),
                 [&](const Extents& row) { Row(source, row).copy_to({target, row}, source.shape.back()); });
}

bool are_same_matrix(const TensorView& a, const TensorView& b) {
  if (a.type != b.type || a.shape != b.shape) return false;
  if (a.data == b.data && a.strides == b.strides) return true;
  const Tensor row_of_a = Tensor::allocate(a.type, {a.shape[1]});
  const Tensor row_of_b = Tensor::allocate(a.type, {a.shape[1]});
  for (int64_t row = 0; row < a.shape[0]; ++row) {
    copy_elements(a.at({row}), row_of_a);
    copy_elements(b.at({row}), row_of_b);
    if (row_of_a.dense_bytes().text() != row_of_b.dense_bytes().text()) return false;
  }
  return true;
}

void coalesce_axes(std::span<TensorView> views, size_t kept_axes, size_t min_rank) {
  const Extents shape = views.front().shape;
  const size_t free_axes = shape.size() - kept_axes;
  size_t rank = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (axis < free_axes && shape[axis] == 1) continue;
    const bool continues =
        axis < free_axes && rank > 0 && std::ranges::all_of(views, [&](const TensorView& view) {
          return view.strides[rank - 1] == view.strides[axis] * shape[axis];
        });
    if (!continues) ++rank;
    for (TensorView& view : views) {
      view.shape[rank - 1] = continues ? view.shape[rank - 1] * shape[axis] : view.shape[axis];
      view.strides[rank - 1] = view.strides[axis];
    }
  }
  const size_t padding = min_rank > rank ? min_rank - rank : 0;
  const auto pad_front = [&](Extents& extents, int64_t filler) {
    extents.resize(rank + padding);
    std::fill(extents.begin(), std::shift_right(extents.begin(), extents.end(), padding), filler);
  };
  for (TensorView& view : views) {
    pad_front(view.shape, 1);
    pad_front(view.strides, 0);
  }
}

Tensor Tensor::allocate(ElementType type, const Extents& shape) {
  std::shared_ptr<std::byte> memory = allocate_bytes(byte_count(type, shape));
  Tensor tensor{TensorView::dense(type, shape, memory.get()), memory};
  clear_padding(tensor);
  return tensor;
}

Tensor Tensor::scalar(ElementType type, Scalar value) {
  Tensor tensor = allocate(type, {});
  tensor.set({}, value);
  return tensor;
}

Tensor Tensor::of_integers(std::span<const int64_t> values) {
  Tensor tensor = allocate(ElementType::kInt64, {std::ssize(values)});
  std::ranges::copy(std::as_bytes(values), tensor.data);
  return tensor;
}

Tensor Tensor::from_bytes(ElementType type, const Extents& shape, const SharedBytes& bytes) {
  const int64_t needed = byte_count(type, shape);
  if (std::ssize(bytes.bytes) != needed) {
    fail(ErrorKind::kInvalidModel, "it holds {} bytes, but {}{} takes {}", bytes.bytes.size(), type,
         format_list(shape), needed);
  }
  const Tensor shared{TensorView::dense(type, shape, bytes.bytes.data()), bytes.owner};
  return reinterpret_cast<uintptr_t>(shared.data) % bytes_of(type) == 0 ? shared : shared.cast(type);
}

Tensor Tensor::cast(ElementType target) const {
  Tensor result = allocate(target, shape);
  copy_elements(*this, result);
  return result;
}

SharedBytes Tensor::dense_bytes() const {
  // Part of a last byte may hold another view's elements, which would make equal tensors differ.
  const bool fills_its_bytes = bit == 0 && count() * bits_of(type) % 8 == 0;
  const Tensor tensor = is_dense() && fills_its_bytes ? *this : cast(type);
  return {tensor.owner, {tensor.data, static_cast<size_t>(byte_count(type, shape))}};
}

}  // namespace tilefuse::ir
