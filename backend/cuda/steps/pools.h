#pragma once

#include "backend/cuda/encoder.h"

namespace tilefuse::cuda {

// An input that a step writes to. A generator keeps those on the GPU. If a session's caller has one
// elsewhere, it makes a round trip.
class BorrowedPool {
 public:
  BorrowedPool(Encoder& encoder, size_t operand);

  const ir::TensorView& view() const { return view_; }
  // Follows the step's last launch.
  void give_back() const;

 private:
  void copy(std::byte* to, const std::byte* from) const;

  Encoder& encoder_;
  ir::TensorView view_;
  std::byte* callers_ = nullptr;
  std::byte* own_ = nullptr;
  int64_t bytes_ = 0;
};

}  // namespace tilefuse::cuda
