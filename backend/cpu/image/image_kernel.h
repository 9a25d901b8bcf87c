// Fusion across layers. An ImageKernel can compute any region of its result into any memory. So the next step
// may inline it: each of that step's tiles has the region that it reads computed into scratch memory, where
// it stays in the cache. Whether that pays depends on the sizes, and so is decided at binding. It never
// changes a bit.
#pragma once

#include "backend/cpu/image/image.h"
#include "backend/cpu/tiled_kernel.h"

namespace tilefuse::cpu {

// How a step reads an input: in regions of at most this size, whose channels start at a panel.
struct Reading {
  Pixel extents;
  int64_t channels;
  double repeats = 1;  // How often, on average, each element is asked for.
};

// What a tile may spend on one such region.
int64_t region_bytes();
// Whether a convolution gains from being inlined. Only a result that would leave the cache is worth any extra
// work.
bool is_worth_recomputing(int64_t result_bytes, const Reading& reading);

class ImageKernel;

// An input that lies in memory, or that the step before computes on demand.
class ImageInput {
 public:
  void follow(ImageKernel& producer) { producer_ = &producer; }

  void bind(const ir::TensorView& view);
  // Whether the step before would be inlined.
  bool would_inline(const Reading& reading) const;
  // What it would then read itself, for each pixel and whatever the channels.
  int64_t bytes_behind() const;
  // Decides on that, and with it on the strides. A null `reading` rules it out.
  void plan(const Reading* reading, ScratchLayout& scratch);

  bool is_computed() const { return is_computed_; }
  const Pixel& extents() const { return extents_; }
  const Image& layout() const { return image_; }
  // It holds the region until the next call.
  Image read(const Region& region, const Tile& tile) const;

 private:
  ImageKernel* producer_ = nullptr;
  bool is_its_result_ = false;
  bool is_computed_ = false;
  Pixel extents_{};
  Image image_{};
  int64_t region_offset_ = 0;
  int64_t scratch_offset_ = 0;
};

class ImageKernel : public TiledKernel {
 public:
  using TiledKernel::TiledKernel;

  // Offers the step just before, whose result only this one reads. It must be bound first.
  void follow(ImageKernel& producer);
  // If so, its own tiles need not run.
  bool is_inlined() const { return is_inlined_; }

  // Once bound. A kernel that can only inline others leaves these as they are.
  virtual bool gains_from_inlining(const Reading& /*reading*/) const { return false; }
  virtual int64_t bytes_per_pixel() const { return 0; }
  virtual void produce(const Region& /*region*/, const Image& /*to*/, const Tile& /*tile*/) const {
    std::unreachable();
  }

 protected:
  // The operand that `input_` stands for.
  virtual size_t choose_operand(size_t /*offered*/) { return 0; }

  // Cuts the result finer, while threads lack tiles and the tiles would repay waking one.
  RegionGrid share_out(const Pixel& extents, int64_t channels, int64_t most_pixels, int64_t most_channels,
                       int64_t least_elements) const;

  ImageInput input_;

 private:
  friend class ImageInput;

  bool is_inlined_ = false;
};

}  // namespace tilefuse::cpu
