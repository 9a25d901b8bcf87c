// The part of a convolution's input that lies under a tile. It is copied into scratch memory: padded, with
// its channels last, decoded, and with the prologue applied. The inner loop then reads every window where it
// lies in the patch, so nothing is copied once for each tap. An input that needs none of this is its own
// patch. Sizes count words of 32 bits, each of which is a float or holds several codes.
#pragma once

#include <span>

#include "backend/cpu/conv/conv_kernel.h"

namespace tilefuse::cpu {

class Patch {
 public:
  // All these must outlive it.
  Patch(const InstructionSet& simd, const ConvForm& form, const ByAxis<WindowAxis>& axes,
        const InputDecoder& decoder);

  // The words of one pixel.
  int64_t tap_depth() const { return tap_depth_; }
  // Once the axes are bound.
  bool is_in_place() const;

  // Once they are cut, for an input with these strides.
  void lay_out(const Pixel& input_strides);
  // What a tile's patch takes in the cache.
  int64_t words() const { return words_; }
  void plan(ScratchLayout& scratch);

  // Where a tap lies from the start of its window, and a window from the one before it.
  int64_t offset_of_tap(const ir::Extents& tap) const;
  int64_t row_step() const { return row_step_; }
  // Writes the offset in the patch of each place's window.
  std::span<const int64_t> locate_windows(const Box& places, int64_t* offsets) const;
  // The unsigned code that stands for zero.
  uint8_t zero(const Image& input) const;
  const float* fill(const Box& places, const Image& input, Range channels, float* scratch) const;

 private:
  struct Source {
    const Box& places;
    const Image& input;
    Range channels;
    uint8_t zero;
    float padding;
    float* scratch;
  };

  void copy(const Source& source, size_t axis, Pixel pixel, float* patch) const;
  void copy_line(const Source& source, const Matrix& from, int64_t count, float* to) const;

  const InstructionSet& simd_;
  const ConvForm& form_;
  const ByAxis<WindowAxis>& axes_;
  const InputDecoder& decoder_;
  int64_t tap_depth_;

  bool is_in_place_ = false;
  Pixel slot_strides_{};
  int64_t row_step_ = 0;
  int64_t words_ = 0;
  int64_t offset_ = 0;
};

}  // namespace tilefuse::cpu
