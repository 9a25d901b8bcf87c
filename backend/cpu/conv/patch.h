// The part of a convolution's input that lies under a tile. It is copied into scratch memory: padded, with
// its channels last, decoded, and with the prologue applied. The inner loop then reads every window where it
// lies in the patch, so nothing is copied once for each tap. An input that needs none of this is its own
// patch.
#pragma once

#include <span>
#include <vector>

#include "backend/cpu/conv/pixels.h"
#include "backend/cpu/conv/windows.h"
#include "backend/cpu/tiled_kernel.h"

namespace tilefuse::cpu {

// The program that decodes the input and applies the prologue as a patch is filled. Its inputs are the op's
// input, and then the parameters of that input's encoding.
ir::Program patch_program(const ir::Conv& op);

class Patch {
 public:
  // The axes must outlive it.
  Patch(const KernelContext& context, const ir::Conv& op, const ByAxis<WindowAxis>& axes);

  // After the axes are bound. `must_copy` if the inner loop would read beyond the last channel.
  void bind(std::span<const ir::TensorView> inputs, bool must_copy);
  bool is_in_place() const { return is_in_place_; }

  // After the axes are cut, for tiles that read so many channels.
  void lay_out(int64_t channels);
  // What a tile's patch takes in the cache.
  int64_t floats() const { return floats_; }
  // The start of scratch memory must have room for `program`.
  void plan(ScratchLayout& scratch) { offset_ = scratch.take(is_in_place_ ? 0 : floats_); }
  const VectorProgram& program() const { return program_; }

  // Where a tap lies from the start of its window.
  int64_t offset_of_tap(const ir::Extents& tap) const;
  // Writes the offset in the patch of each place's window, and gives the filled part of `offsets`.
  std::span<const int64_t> locate_windows(const Box& places, std::span<int64_t> offsets) const;
  const float* fill(const Box& places, Range channels, float* scratch) const;

 private:
  void copy(const Box& places, size_t axis, const Matrix& source, Range channels, float* patch,
            float* scratch) const;

  const ir::Conv& op_;
  const ByAxis<WindowAxis>& axes_;
  VectorProgram program_;

  ir::TensorView x_;
  std::vector<ir::TensorView> parameters_;  // Of its encoding.
  bool is_in_place_ = false;
  ByAxis<int64_t> slot_strides_{};
  int64_t floats_ = 0;
  int64_t offset_ = 0;
};

}  // namespace tilefuse::cpu
