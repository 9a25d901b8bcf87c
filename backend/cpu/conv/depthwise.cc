// A convolution whose groups are narrower than a panel. Channels stay in their lanes, the input is read where
// it lies, and taps in the padding are skipped.
#include <fmt/format.h>

#include "backend/cpu/conv/conv_kernel.h"

namespace tilefuse::cpu {
namespace {

constexpr int64_t kBlockColumns = 4 * kPanel;
constexpr int64_t kStripPixels = 112;  // Their sums stay in L1 for the epilogue.

class DepthwiseKernel final : public ConvKernel {
 public:
  DepthwiseKernel(const KernelContext& context, const ConvForm& form)
      : ConvKernel(context, form), is_weight_ready_(weight_.is_packed() && weight_.is_plain_float()) {}

  void run(const Tile& tile) const override { convolve(grid_[tile.index], output_, tile); }

  bool gains_from_inlining(const Reading& reading) const override {
    return pays_to_inline(reading, grid_.channels.piece);
  }

  void produce(const Region& region, const Image& to, const Tile& tile) const override {
    const RegionGrid parts = grid_.over(region);
    for (int64_t index = 0, count = parts.count(); index < count; ++index) convolve(parts[index], to, tile);
  }

  std::string describe_tile() const override {
    return fmt::format("{}x{}, depthwise", count_of(grid_.piece()),
                       std::min(grid_.channels.piece, grid_.channels.extent));
  }

 private:
  // A tile's operands.
  struct Operands {
    Image input;
    Region reach;
    const float* weights;
    int64_t weight_stride;
  };

  Work divide(const ir::Evaluation& tensors) override {
    constexpr int64_t kLeastElements = 8192;
    ScratchLayout scratch = bind_tensors(tensors);
    choose_loop();
    const int64_t channels = tensors.output().shape[1];
    const int64_t block = Partition::even(channels, kBlockColumns, kPanel).piece;
    const auto cut = [&](int64_t pixels) {
      for (const WindowAxis& axis : axes_) pixels /= std::max<int64_t>(axis.step(), 1);
      grid_ = share_out(place_counts(), channels, pixels, block, kLeastElements);
      return reading_for(grid_.piece(), std::min(block, channels));
    };
    // Each block of channels has an inlined step read its own input again, so that must stay in the cache
    // too.
    const int64_t block_bytes = block * kFloatBytes;
    Reading reading = cut(
        std::min(region_bytes() / block_bytes, 2 * region_bytes() / (block_bytes + input_.bytes_behind())));
    // In memory, the CPU fetches all of a pixel's channels at once, and the other blocks should come before
    // they leave.
    const int64_t fewest_pixels = 4 * std::min(input_.extents()[kLineAxis], kStripPixels);
    if (!input_.would_inline(reading))
      reading = cut(std::max(region_bytes() / ir::bytes_of(tensors.inputs[0].type, channels), fewest_pixels));
    plan_pixels(reading, scratch);

    // The lines under one line of windows stay in L1 for the next.
    const int64_t lines = std::ssize(axes_[1].taps()) * std::ssize(axes_[2].taps());
    const int64_t place_bytes = lines * std::max<int64_t>(axes_[kLineAxis].step(), 1) * block * kFloatBytes;
    most_outputs_ = std::clamp<int64_t>(l1_cache_bytes() * 2 / 3 / place_bytes / 8 * 8, 32, kStripPixels);

    sums_offset_ = scratch.take(kStripPixels * block);
    runs_offset_ = scratch.take(form_.depth / form_.tap_depth * int64_t{sizeof(TapRun)} / kFloatBytes);
    weights_offset_ = scratch.take(is_weight_ready_ ? 0 : round_up(form_.depth, kStep) * block);
    decode_offset_ = scratch.take(weight_.decode_scratch_floats(kPanel));
    return {.tiles = {grid_.count()}, .scratch_floats = scratch.size()};
  }

  void choose_loop() {
    const WindowAxis& line = axes_[kLineAxis];
    const auto find = [&] { return simd().convolving.find_depthwise(run_taps_, line.step(), form_.columns); };
    phases_ = form_.op.dilations.back();
    run_taps_ = std::ssize(line.taps());
    const bool has_long_phases = phases_ == 1 || (line.step() == 1 && line.places() >= 4 * phases_);
    if (form_.op.transposed || !has_long_phases || !find()) phases_ = run_taps_ = 1;
    loop_ = find();
  }

  // With a dilation of d, every d'th output and every d'th pixel make a line with none.
  void convolve_phases(const DepthwiseLine& line, std::span<TapRun> runs) const {
    const int64_t first = runs.empty() ? 0 : runs.front().first;
    int64_t moved = 0;
    for (int64_t phase = 0; phase < std::min(phases_, line.outputs); ++phase) {
      const int64_t start = ((first + phase) % phases_ + phases_) % phases_;
      for (TapRun& run : runs)
        run = {run.line + (start - moved) * line.pixel_stride, (first + phase - start) / phases_,
               run.weights};
      moved = start;
      DepthwiseLine own = line;
      own.length = ceil_div(std::max<int64_t>(line.length - start, 0), phases_);
      own.outputs = ceil_div(line.outputs - phase, phases_);
      own.pixel_stride *= phases_;
      own.c += phase * std::exchange(own.c_stride, own.c_stride * phases_);
      own.post_ops = line.post_ops.of_rows(phase, phases_);
      loop_(own);
    }
  }

  void convolve(const Region& places, const Image& to, const Tile& tile) const {
    const Region reach{reach_of(places.pixels), places.channels};
    Operands operands{read_pixels(reach, tile), reach};
    const OperandMatrix b = weight_.at({});
    if (is_weight_ready_) {
      operands.weights = b.codes().at(0, places.channels.begin).floats();
      operands.weight_stride = b.codes().panel_stride;
    } else {
      operands.weights = tile.scratch + weights_offset_;
      operands.weight_stride = round_up(form_.depth, kStep) * kPanel;
      b.decode_panels({0, form_.depth}, places.channels, tile.scratch + weights_offset_,
                      operands.weight_stride, tile.scratch + decode_offset_);
    }
    for (const WindowAxis::Zone& depth : axes_[1].zones()) {
      for (const WindowAxis::Zone& lines : axes_[2].zones()) {
        for (const WindowAxis::Zone& line : axes_[kLineAxis].zones()) {
          const Box& all = places.pixels;
          convolve_zone({all[0], overlap(all[1], depth.places), overlap(all[2], lines.places),
                         overlap(all[3], line.places)},
                        {0, depth.residue, lines.residue, line.residue}, operands, to, tile);
        }
      }
    }
  }

  void convolve_zone(const Box& places, const Pixel& residue, const Operands& operands, const Image& to,
                     const Tile& tile) const {
    if (count_of(extents_of(places)) == 0) return;
    const Partition parts = Partition::even(places[kLineAxis].size, most_outputs_, 8);
    for (int64_t index = 0; index < parts.count(); ++index) {
      Box part = places;
      part[kLineAxis] = {places[kLineAxis].begin + parts[index].begin, parts[index].size};
      convolve_lines(part, residue, operands, results_of(part, to, residue), tile);
    }
  }

  void convolve_lines(const Box& places, const Pixel& residue, const Operands& operands,
                      const PixelRuns& results, const Tile& tile) const {
    const Range channels = operands.reach.channels;
    const int64_t width = places[kLineAxis].size;
    const Matrix sums = Matrix::of_floats(tile.scratch + sums_offset_, padded(channels.size));
    auto* runs = reinterpret_cast<TapRun*>(tile.scratch + runs_offset_);
    DepthwiseLine line{.length = operands.reach.pixels[kLineAxis].size,
                       .pixel_stride = operands.input.strides[kLineAxis],
                       .step = axes_[kLineAxis].step(),
                       .outputs = width,
                       .columns = channels.size,
                       .group = form_.columns,
                       .weight_stride = operands.weight_stride,
                       .c_stride = sums.row_stride};
    const int64_t rows = results.count();
    const PostOps of_all = post_ops_for(results, {0, rows}, channels);
    const bool has_post_ops = of_all.to || post_ops_for(results, {0, width}, channels).to;
    Pixel place = corner_of(places);
    Range waiting{0, 0};  // The rows whose sums wait for the epilogue.
    for (int64_t row = 0; row < rows; row += width) {
      const std::span own(runs, list_runs(place, residue, operands, runs));
      line.runs = own;
      line.c = sums.at(waiting.size, 0).floats();
      if (has_post_ops)
        line.post_ops = of_all.to ? of_all.of_rows(row) : post_ops_for(results, {row, width}, channels);
      phases_ == 1 ? loop_(line) : convolve_phases(line, own);
      if (!has_post_ops) waiting.size += width;
      if (!has_post_ops && (waiting.size + width > kStripPixels || row + width == rows))
        run_epilogue(results, std::exchange(waiting, {row + width, 0}), channels, sums, tile);
      for (size_t axis = kLineAxis; axis-- > 0;) {
        if (++place[axis] < places[axis].begin + places[axis].size) break;
        place[axis] = places[axis].begin;
      }
    }
  }

  // For the line of windows that starts at a place. Gives the end of the list.
  TapRun* list_runs(const Pixel& place, const Pixel& residue, const Operands& operands, TapRun* runs) const {
    const Box& reach = operands.reach.pixels;
    const auto for_each_tap = [&](size_t axis, int64_t hop, const auto& visit) {
      const std::vector<WindowAxis::Tap>& taps = axes_[axis].taps();
      for (int64_t tap = 0; tap < std::ssize(taps); tap += hop) {
        const int64_t position = place[axis] * axes_[axis].step() + taps[tap].shift - reach[axis].begin;
        if (taps[tap].residue == residue[axis] &&
            (axis == kLineAxis || (position >= 0 && position < reach[axis].size)))
          visit(tap, position);
      }
    };
    Pixel corner = corner_of(reach);
    corner[0] = place[0] * axes_[0].step();
    const float* first = operands.input.at(corner, operands.reach.channels.begin).floats();
    const Pixel& strides = operands.input.strides;
    const int64_t height = std::ssize(axes_[2].taps());
    const int64_t width = std::ssize(axes_[kLineAxis].taps());
    for_each_tap(1, 1, [&](int64_t deep, int64_t z) {
      for_each_tap(2, 1, [&](int64_t down, int64_t y) {
        for_each_tap(kLineAxis, run_taps_, [&](int64_t across, int64_t x) {
          const int64_t tap = (deep * height + down) * width + across;
          *runs++ = {first + z * strides[1] + y * strides[2], x,
                     operands.weights + tap * form_.tap_depth * kPanel};
        });
      });
    });
    return runs;
  }

  bool is_weight_ready_;
  DepthwiseLoop loop_ = nullptr;
  int64_t run_taps_ = 1;
  int64_t phases_ = 1;
  RegionGrid grid_;
  int64_t most_outputs_ = 0;  // Of one call of the loop.
  int64_t sums_offset_ = 0;
  int64_t runs_offset_ = 0;
  int64_t weights_offset_ = 0;
  int64_t decode_offset_ = 0;
};

}  // namespace

KernelPointer make_depthwise_conv(const KernelContext& context, const ConvForm& form) {
  return std::make_unique<DepthwiseKernel>(context, form);
}

}  // namespace tilefuse::cpu
