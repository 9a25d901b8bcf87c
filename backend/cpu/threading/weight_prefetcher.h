#pragma once

#include <algorithm>

#include "backend/cpu/tiled_kernel.h"
#include "backend/cpu/tiling.h"

namespace tilefuse::cpu {

// Decoding is bound by memory, which would idle whenever a thread waits for another. So a waiting thread
// fetches the weights that it will read next into its own cache.
class WeightPrefetcher {
 public:
  // This reads nothing of the kernel, which is not in the cache either. It may be null.
  void aim_at(const TiledKernel* kernel) {
    kernel_ = kernel;
    lines_left_ = 0;
  }

  // Takes so little time that the thread can look for work between two calls.
  void fetch_some(int64_t thread, int64_t threads) {
    if (kernel_) start(*std::exchange(kernel_, nullptr), thread, threads);
    if (lines_left_ <= 0) return;
    for (int64_t line = 0; line < kLinesAtOnce; ++line, codes_ += kAlignment)
      __builtin_prefetch(codes_, 0, /*to the L2 cache*/ 2);
    for (int64_t byte = 0; byte < scales_step_; byte += kAlignment)
      __builtin_prefetch(scales_ + byte, 0, /*to the L2 cache*/ 2);
    scales_ += scales_step_;
    lines_left_ -= kLinesAtOnce;
  }

 private:
  static constexpr int64_t kLinesAtOnce = 16;

  void start(const TiledKernel& kernel, int64_t thread, int64_t threads) {
    const int64_t tiles = kernel.work().tiles[kernel.work().phase_of_weights.value_or(0)];
    threads = std::min(threads, tiles);
    if (thread >= threads) return;
    const auto [codes, scales] = kernel.weights_from(tiles * thread / threads);
    const int64_t lines = std::ssize(codes) / kAlignment;
    codes_ = codes.data();
    scales_ = scales.data();
    scales_step_ = std::ssize(scales) * kLinesAtOnce / std::max<int64_t>(lines, 1);
    lines_left_ = std::min(lines / (threads - thread), l2_cache_bytes() / 2 / kAlignment);
  }

  const TiledKernel* kernel_ = nullptr;  // Until it has been asked where its weights are.
  const std::byte* codes_ = nullptr;
  const std::byte* scales_ = nullptr;
  int64_t scales_step_ = 0;
  int64_t lines_left_ = 0;
};

}  // namespace tilefuse::cpu
