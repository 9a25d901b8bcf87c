#include "tilefuse/tensor.h"

#include "api/bridge.h"

namespace tilefuse {

Tensor::Tensor(ElementType type, std::vector<int64_t> shape) {
  const ir::Tensor memory = ir::Tensor::allocate(type, ir::Extents(shape));
  *this = borrow(type, std::move(shape), memory.data, memory.owner);
}

Tensor Tensor::borrow(ElementType type, std::vector<int64_t> shape, void* data,
                      std::shared_ptr<const void> owner) {
  const int64_t size = api::check_memory(type, ir::Extents(shape), data);
  Tensor tensor;
  tensor.type_ = type;
  tensor.shape_ = std::move(shape);
  tensor.bytes_ = {static_cast<std::byte*>(data), static_cast<size_t>(size)};
  tensor.owner_ = std::move(owner);
  return tensor;
}

size_t Tensor::element_count() const { return ir::Extents(shape_).product(); }

Tensor Tensor::cast(ElementType type) const {
  return api::to_public(ir::Tensor{api::view_of(*this)}.cast(type));
}

}  // namespace tilefuse
