#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <new>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <utility>

#include "backend/cpu/simd/instruction_set.h"
#include "runtime/device.h"

namespace tilefuse::cpu {

// What a kernel is made from.
struct KernelContext {
  const runtime::Plan& plan;
  const runtime::Step& step;
  const InstructionSet& simd;
  int threads;
};

// A step's work for the tensors that it is bound to: up to three phases, each a grid of tiles that may
// run in any order and at the same time. Every result must be the same for any number of threads.
struct Work {
  static constexpr size_t kPhases = 3;

  std::array<int64_t, kPhases> tiles{};
  int64_t scratch_floats = 0;    // For each thread.
  int64_t workspace_floats = 0;  // Shared by all tiles, to carry results from one phase to the next.
  // The phase that reads weights which are known beforehand, if one does.
  std::optional<size_t> phase_of_weights{};
};

// Memory that a thread reads from front to back, both at the same pace: a weight's codes and their scales.
using WeightStreams = std::array<std::span<const std::byte>, 2>;

struct Tile {
  size_t phase;
  int64_t index;
  float* scratch;
  float* workspace;
};

// A kernel computes one tile at a time. It never forks or waits, and unless it is the plain `evaluate`
// it never allocates.
class TiledKernel : public runtime::Kernel {
 public:
  explicit TiledKernel(const KernelContext& context)
      : step_(context.step), simd_(context.simd), threads_(context.threads) {}

  void bind(const ir::Evaluation& tensors) final;
  virtual void run(const Tile& tile) const = 0;
  // The position, in row-major order, of the first element of the result that needs a tile. Any earlier one
  // will do, but then less of the work can overlap with a collective.
  virtual int64_t first_element(size_t /*phase*/, int64_t /*tile*/) const { return 0; }
  // Where a thread will read weights from if it starts with this tile of Work::phase_of_weights.
  virtual WeightStreams weights_from(int64_t /*tile*/) const { return {}; }
  // For `inspect`, once bound.
  virtual std::string describe_tile() const { return ""; }

  const runtime::Step& step() const { return step_; }
  const Work& work() const { return work_; }

 protected:
  // Called only if there is something to compute: the outputs are not all empty.
  virtual Work divide(const ir::Evaluation& tensors) = 0;

  const InstructionSet& simd() const { return simd_; }
  int threads() const { return threads_; }

 private:
  const runtime::Step& step_;
  const InstructionSet& simd_;
  int threads_;
  Work work_;
};

inline void TiledKernel::bind(const ir::Evaluation& tensors) {
  const bool is_idle =
      std::ranges::all_of(tensors.outputs, [](const ir::TensorView& output) { return output.count() == 0; });
  work_ = is_idle ? Work() : divide(tensors);
}

// An object in each thread's scratch memory.
template <class T>
struct ScratchObject {
  static_assert(std::is_trivially_destructible_v<T>);

  int64_t offset = 0;

  T& make(const Tile& tile) const { return *new (tile.scratch + offset) T; }
  const T& in(const Tile& tile) const {
    return *std::launder(reinterpret_cast<const T*>(tile.scratch + offset));
  }
};

// Hands out the parts of a thread's scratch memory as offsets, each on a cache line of its own.
class ScratchLayout {
 public:
  int64_t take(int64_t floats) { return std::exchange(size_, size_ + padded(floats)); }
  template <class T>
  ScratchObject<T> take() {
    return {take(ceil_div(int64_t{sizeof(T)}, kFloatBytes))};
  }
  int64_t size() const { return size_; }

 private:
  int64_t size_ = 0;
};

}  // namespace tilefuse::cpu
