#pragma once

#include <functional>
#include <memory>

#include "backend/cuda/driver/gpu.h"
#include "ir/tensor.h"

namespace tilefuse::cuda {

// The tensors of both ops are of float32 or halves, are not empty, and start on a boundary of this many
// bytes.
inline constexpr int64_t kDnnAlignment = 16;

// Over two or three spatial axes. The tensors are dense, with their second axis last in memory.
struct DnnConvolution {
  ir::TensorView x;        // [batch, channels, positions...]
  ir::TensorView weights;  // [filters, channels of a group, taps...]
  ir::TensorView y;        // [batch, filters, positions...]
  ir::Extents before;
  ir::Extents after;
  ir::Extents strides;
  ir::Extents dilations;
};

// softmax(scale * queries · keys') · values, in halves. Each tensor is [batch, heads, positions, width], with
// dense and aligned rows. The keys and the values may have fewer heads, which neighbouring queries' heads
// share.
struct DnnAttention {
  ir::TensorView queries;
  ir::TensorView keys;
  ir::TensorView values;
  ir::TensorView output;
  float scale;
};

// cuDNN, for one queue.
class Dnn {
 public:
  using Call = std::function<void()>;
  // Gives memory that the call may use while it runs.
  using Scratch = std::function<std::byte*(int64_t bytes)>;

  // It is no error if the library is missing, or older than 9.13. No op then has an engine.
  Dnn();

  // Each chooses an engine that sums in float32, and gives a function that enqueues it, or an empty one if
  // there is none. The function must not outlive this object.
  Call prepare(const DnnConvolution& convolution, const Stream& stream, const Scratch& scratch);
  Call prepare(const DnnAttention& attention, const Stream& stream, const Scratch& scratch);

 private:
  class Handle;

  std::shared_ptr<Handle> handle_;
};

}  // namespace tilefuse::cuda
