#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "tilefuse/tensor.h"

namespace tilefuse {

/// The memory of the GPU that a rank's plans for CUDA run on. Threads may share it.
///
/// A session of such a plan takes inputs and outputs there too, whether they come from here or are borrowed
/// from another library. The host must not touch their elements, so Tensor::cast and a Reference do not take
/// them.
class GpuMemory {
 public:
  /// Throws an error of the kind `device` if there is no GPU.
  explicit GpuMemory(int rank = 0);

  /// The GPU's number, as CUDA and DLPack have it.
  int ordinal() const;

  /// Leaves the elements uninitialised.
  Tensor allocate(ElementType type, std::vector<int64_t> shape) const;
  /// Between tensors of one type and shape, each in any memory. It has finished when it returns.
  void copy(const Tensor& from, const Tensor& to) const;

  /// A session waits for no other library's work. For DLPack's way to wait, give the library this
  /// `cudaStream_t`, and then call `synchronize`.
  void* stream() const;
  void synchronize() const;

 private:
  struct Impl;

  std::shared_ptr<const Impl> impl_;
};

}  // namespace tilefuse
