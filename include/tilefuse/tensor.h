#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tilefuse/element_type.h"

namespace tilefuse {

/// A dense array in row-major order. Copies of a Tensor share its elements.
class Tensor {
 public:
  /// Allocates the elements, and leaves them uninitialised.
  Tensor(ElementType type, std::vector<int64_t> shape);

  /// Uses the caller's memory, which must be aligned for the type. It must stay valid for as long as the
  /// tensor is used, which `owner` may see to.
  static Tensor borrow(ElementType type, std::vector<int64_t> shape, void* data,
                       std::shared_ptr<const void> owner = {});

  ElementType type() const { return type_; }
  const std::vector<int64_t>& shape() const { return shape_; }
  size_t element_count() const;
  std::span<std::byte> bytes() const { return bytes_; }

  /// The elements as T, which is the caller's to match with type().
  template <class T>
  std::span<T> elements() const {
    return {reinterpret_cast<T*>(bytes_.data()), bytes_.size() / sizeof(T)};
  }

  /// A copy in another type, converted as by ONNX's Cast.
  Tensor cast(ElementType type) const;

 private:
  Tensor() = default;

  ElementType type_ = ElementType::kFloat32;
  std::vector<int64_t> shape_;
  std::span<std::byte> bytes_;
  std::shared_ptr<const void> owner_;
};

/// One axis of a tensor whose shape may vary from run to run.
struct Axis {
  std::optional<int64_t> size;  ///< If it is the same in every run.
  std::string formula;          ///< The size, a symbol's name, or for an output a formula such as "2*n".
};

/// An input or output of a model.
struct TensorInfo {
  std::string name;
  ElementType type = ElementType::kFloat32;
  std::vector<Axis> shape;
  bool is_updated = false;  ///< Whether it is an input that a run writes to, as it does to a paged cache.
};

}  // namespace tilefuse
