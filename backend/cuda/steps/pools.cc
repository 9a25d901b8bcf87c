#include "backend/cuda/steps/pools.h"

#include <algorithm>

namespace tilefuse::cuda {

BorrowedPool::BorrowedPool(Encoder& encoder, size_t operand)
    : encoder_(encoder), view_(encoder.input(operand)) {
  if (view_.count() == 0 || Gpu::holder_of(view_.data) == encoder.context().gpu.ordinal) return;
  int64_t lowest = 0;
  int64_t count = 1;
  for (size_t axis = 0; axis < view_.rank(); ++axis) {
    const int64_t reach = (view_.shape[axis] - 1) * view_.strides[axis];
    lowest += std::min<int64_t>(reach, 0);
    count += std::abs(reach);
  }
  callers_ = view_.moved(lowest).data;
  bytes_ = ir::bytes_of(view_.type, count);
  own_ = encoder.scratch(bytes_);
  view_.data = own_ + (view_.data - callers_);
  encoder.commands().can_be_captured = false;
  copy(own_, callers_);
}

void BorrowedPool::give_back() const {
  if (callers_) copy(callers_, own_);
}

void BorrowedPool::copy(std::byte* to, const std::byte* from) const {
  encoder_.add([=, bytes = bytes_, &stream = encoder_.stream()] { stream.copy(to, from, bytes); });
}

}  // namespace tilefuse::cuda
