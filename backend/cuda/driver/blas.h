#pragma once

#include <functional>

#include "backend/cuda/driver/gpu.h"
#include "tilefuse/element_type.h"

namespace tilefuse::cuda {

// result = a · b + bias + addend for each of a batch, summed in float32.
//
// Either both operands have float32 scales, or neither has. Those of a are [depth / 128, rows], and the rows
// are a multiple of 4. Those of b are [columns / 128, depth / 128], with each row padded to a multiple of 4.
struct Gemm {
  static constexpr int64_t kScaleBlock = 128;

  // Its rows, or else its columns, are dense and do not overlap.
  struct Matrix {
    std::byte* data;
    int64_t pitch;
    bool has_dense_rows;
    int64_t batch_stride;
    std::byte* scales = nullptr;  // With these it holds E4M3 codes, which are dense along k.
  };

  ElementType type;
  bool allows_tf32;
  int64_t batch;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  Matrix a;
  Matrix b;
  std::byte* result;  // Dense.
  std::byte* bias;    // A dense row, or null.
  std::byte* addend;  // Like the result, or null.
};

// cuBLASLt, for one stream.
class Blas {
 public:
  explicit Blas(const Gpu& gpu);

  // Chooses a kernel, and gives a function that enqueues it. The function must not outlive this object.
  std::function<void()> prepare(const Gemm& gemm, const Stream& stream) const;

 private:
  std::shared_ptr<void> handle_;
  Memory workspace_;
};

}  // namespace tilefuse::cuda
