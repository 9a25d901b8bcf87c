// What the kernels for convolutions share: their tensors, where their windows lie, and their epilogue.
#pragma once

#include "backend/cpu/conv/forms.h"
#include "backend/cpu/conv/windows.h"
#include "backend/cpu/image/image_kernel.h"
#include "backend/cpu/microkernels/register_epilogue.h"

namespace tilefuse::cpu {

// Turns the input's codes into values, and applies the prologue.
struct InputDecoder {
  VectorProgram program;
  std::vector<Image> parameters;  // Of the input's encoding.
  bool is_needed = true;          // If not, the input's pixels are arrays of such values already.

  void run(const Region& region, const Image& from, const Image& to, float* scratch) const;
};

class ConvKernel : public ImageKernel {
 protected:
  ConvKernel(const KernelContext& context, const ConvForm& form);

  // The start of the scratch memory is for the programs.
  ScratchLayout bind_tensors(const ir::Evaluation& tensors);
  Pixel place_counts() const;
  int64_t result_bytes() const { return result_bytes_; }

  // The inputs that some places read, and how tiles of so many places read them all.
  Box reach_of(const Box& places) const;
  Reading reading_for(const Pixel& places, int64_t channels, double repeats = 1) const;
  // Whether this step gains from being inlined, and its own input would still gain if that is inlined too.
  // Each of `passes` reads so many channels of the input's same pixels.
  bool pays_to_inline(const Reading& reading, int64_t input_channels, int64_t passes = 1) const;

  // For a kernel that reads float32 pixels where they lie, and skips the padding.
  void plan_pixels(const Reading& reading, ScratchLayout& scratch);
  Image read_pixels(const Region& region, const Tile& tile) const;

  // The results of some places at one residue of each axis: see WindowAxis.
  PixelRuns results_of(const Box& places, const Image& to, const Pixel& residue = {}) const;
  // What does the whole epilogue of some rows in registers, if anything can. Otherwise its `to` is null.
  PostOps post_ops_for(const PixelRuns& results, Range rows, Range channels) const;
  // What to fetch while some rows are summed: nothing, unless the tensors are too large to be in the cache.
  EpilogueRows upcoming_for(const PixelRuns& results, Range rows, Range channels) const;
  void run_epilogue(const PixelRuns& results, Range rows, Range channels, const Matrix& sums,
                    const Tile& tile) const {
    results.apply(epilogue_, rows, channels, &sums, tile.scratch);
  }

  ConvForm form_;
  Operand weight_;
  ByAxis<WindowAxis> axes_;
  InputDecoder decoder_;
  Image output_{};

 private:
  VectorProgram epilogue_;
  RegisterEpilogue leading_;
  std::vector<Image> sides_;
  int64_t result_bytes_ = 0;
  Image decoded_{};
  int64_t decoded_offset_ = 0;
};

}  // namespace tilefuse::cpu
