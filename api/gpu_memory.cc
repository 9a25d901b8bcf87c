#include "tilefuse/gpu_memory.h"

#include "api/bridge.h"
#include "runtime/accelerator.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse {

struct GpuMemory::Impl {
  std::unique_ptr<runtime::Accelerator> gpu;
};

GpuMemory::GpuMemory(int rank) {
  if (rank < 0) fail(ErrorKind::kInvalidArgument, "the rank is {}, but must not be negative", rank);
  impl_ = std::make_shared<const Impl>(runtime::as_discrete(api::find_device("cuda"))->open(rank));
}

int GpuMemory::ordinal() const { return impl_->gpu->ordinal(); }

Tensor GpuMemory::allocate(ElementType type, std::vector<int64_t> shape) const {
  const std::shared_ptr<std::byte> memory = impl_->gpu->allocate(ir::byte_count(type, ir::Extents(shape)));
  return Tensor::borrow(type, std::move(shape), memory.get(), memory);
}

void GpuMemory::copy(const Tensor& from, const Tensor& to) const {
  if (from.type() != to.type() || from.shape() != to.shape()) {
    fail(ErrorKind::kInvalidArgument, "{}{} cannot be copied to {}{}", from.type(), format_list(from.shape()),
         to.type(), format_list(to.shape()));
  }
  impl_->gpu->copy(to.bytes().data(), from.bytes().data(), std::ssize(from.bytes()));
}

void* GpuMemory::stream() const { return impl_->gpu->stream(); }
void GpuMemory::synchronize() const { impl_->gpu->synchronize(); }

}  // namespace tilefuse
