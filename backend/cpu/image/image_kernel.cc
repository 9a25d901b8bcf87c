#include "backend/cpu/image/image_kernel.h"

#include <algorithm>

namespace tilefuse::cpu {

// Smaller regions would be mostly halo, and a CPU with so small an L2 has a quick L3.
int64_t region_bytes() { return std::max<int64_t>(l2_cache_bytes() / 4, 256 << 10); }

bool is_worth_recomputing(int64_t result_bytes, const Reading& reading) {
  constexpr double kMostRepeats = 1.25;
  constexpr int64_t kFewestPixels = 96;  // Fewer would not repay reading the weights again.
  return result_bytes > 2 * region_bytes() && reading.repeats <= kMostRepeats &&
         count_of(reading.extents) >= kFewestPixels;
}

void ImageInput::bind(const ir::TensorView& view) {
  extents_ = extents_of(view);
  image_ = Image::of(view);
  // One that is broadcast, or empty, is left where it is.
  is_its_result_ = producer_ && view.count() > 0;
  for (size_t axis = 0; axis < view.rank(); ++axis)
    is_its_result_ &= view.shape[axis] == 1 || view.strides[axis] != 0;
}

bool ImageInput::would_inline(const Reading& reading) const {
  return is_its_result_ && producer_->gains_from_inlining(reading);
}

int64_t ImageInput::bytes_behind() const { return is_its_result_ ? producer_->bytes_per_pixel() : 0; }

void ImageInput::plan(const Reading* reading, ScratchLayout& scratch) {
  is_computed_ = reading && would_inline(*reading);
  if (producer_) producer_->is_inlined_ = is_computed_;
  if (!is_computed_) return;
  image_ = Image::dense(image_.memory.type, reading->extents, reading->channels);
  region_offset_ =
      scratch.take(ceil_div(image_.strides[0] * reading->extents[0] * image_.memory.element_bits, 32));
  scratch_offset_ = scratch.take(producer_->work().scratch_floats);
}

Image ImageInput::read(const Region& region, const Tile& tile) const {
  if (!is_computed_) return image_;
  const Image image = image_.holding(region, tile.scratch + region_offset_);
  if (count_of(extents_of(region.pixels)) > 0)
    producer_->produce(region, image, {.scratch = tile.scratch + scratch_offset_});
  return image;
}

void ImageKernel::follow(ImageKernel& producer) {
  const std::vector<runtime::ValueId>& inputs = step().inputs;
  const runtime::ValueId result = producer.step().outputs.front();
  if (std::ranges::count(inputs, result) != 1) return;
  const size_t operand = std::ranges::find(inputs, result) - inputs.begin();
  if (choose_operand(operand) == operand) input_.follow(producer);
}

RegionGrid ImageKernel::share_out(const Pixel& extents, int64_t channels, int64_t most_pixels,
                                  int64_t most_channels, int64_t least_elements) const {
  const int64_t wanted = threads() == 1 ? 1 : 4 * threads();
  RegionGrid grid = RegionGrid::of(extents, channels, most_pixels, most_channels);
  for (int64_t pixels = count_of(grid.piece());
       grid.count() < wanted && pixels > 1 && pixels * grid.channels.piece >= 2 * least_elements;
       pixels = count_of(grid.piece()))
    grid = RegionGrid::of(extents, channels, std::min(pixels - 1, ceil_div(pixels * 9, 16)), most_channels);
  return grid;
}

}  // namespace tilefuse::cpu
