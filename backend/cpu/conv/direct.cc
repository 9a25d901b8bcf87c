// A convolution is a product whose rows are pixels and whose columns are output channels, with one such
// product for each group. A tile takes a box of pixels, fills the Patch under it, and sums its windows block
// by block along K.
#include <fmt/format.h>

#include "backend/cpu/conv/depth_blocks.h"

namespace tilefuse::cpu {
namespace {

// Whole tiles of registers, and whole panels if the pixels lie in the lanes.
constexpr int64_t kStripRows = 48;
constexpr int64_t kUsualRows = 8 * kStripRows;
constexpr int64_t kBlockColumns = GatheredProduct::kMostPanels * kPanel;

class DirectKernel final : public ConvKernel {
 public:
  DirectKernel(const KernelContext& context, const ConvForm& form)
      : ConvKernel(context, form),
        microkernel_(make_microkernel({context.simd, form.product(), nullptr, weight_})),
        patch_(context.simd, form_, axes_, decoder_) {}

  void run(const Tile& tile) const override {
    if (tile.phase == kPrepare) return microkernel_->prepare(tile);
    const ir::Extents index = ir::index_at(tile_counts_, tile.index);
    Box places{};
    for (size_t axis = 0; axis < kPixelAxes; ++axis) places[axis] = axes_[axis].pieces()[index[axis]];
    convolve(places, index[kPixelAxes], columns_[index.back()], output_, tile);
  }

  bool gains_from_inlining(const Reading& reading) const override {
    return form_.op.groups == 1 && depth_blocks_.zones().size() == 1 && work().tiles[kPrepare] == 0 &&
           pays_to_inline(reading, form_.tap_depth, ceil_div(form_.columns, reading.channels));
  }

  int64_t bytes_per_pixel() const override {
    return ir::bytes_of(input_.layout().memory.type, form_.tap_depth);
  }

  void produce(const Region& region, const Image& to, const Tile& tile) const override {
    RegionGrid own{.channels = {.piece = padded(region.channels.size)}};
    for (size_t axis = 0; axis < kPixelAxes; ++axis) own.pixels[axis].piece = axes_[axis].longest_piece();
    const RegionGrid parts = own.over(region);
    for (int64_t index = 0, count = parts.count(); index < count; ++index)
      convolve(parts[index].pixels, 0, region.channels, to, tile);
  }

  std::string describe_tile() const override {
    return fmt::format("{}x{}{}", tile_rows(), std::min(columns_.piece, columns_.extent), traits_.label);
  }

 private:
  enum Phase : size_t { kPrepare, kMultiply };

  Pixel tile_extents() const {
    Pixel extents;
    std::ranges::transform(axes_, extents.begin(), &WindowAxis::longest_piece);
    return extents;
  }
  int64_t tile_rows() const { return count_of(tile_extents()); }
  int64_t tile_count() const { return tile_counts_.product(); }
  Reading reading() const {
    return reading_for(tile_extents(), form_.tap_depth, static_cast<double>(columns_.count()));
  }

  Work divide(const ir::Evaluation& tensors) override {
    ScratchLayout scratch = bind_tensors(tensors);
    skip_padding_if_it_pays();
    traits_ = microkernel_->bind({{form_.op.groups}, count_of(place_counts()), form_.columns, form_.depth});
    choose_tiles();
    const Reading own = reading();
    input_.plan(form_.op.groups == 1 ? &own : nullptr, scratch);
    patch_.lay_out(input_.layout().strides);
    patch_.plan(scratch);
    depth_blocks_.list(axes_, patch_, patch_.tap_depth(), traits_.cached_depth);

    const int64_t kept_rows = depth_blocks_.has_several_in_a_zone() ? tile_rows() : 2 * traits_.strip_rows;
    sums_offset_ = scratch.take(kept_rows * kBlockColumns);
    offsets_offset_ = scratch.take(2 * tile_rows());
    Work work = microkernel_->plan({tile_rows(), kBlockColumns, depth_blocks_.most_rows()}, scratch);
    work.tiles[kMultiply] = tile_count();
    work.scratch_floats = scratch.size();
    return work;
  }

  // Each zone reads its weights anew, so zones must save much and be large. The batch has no say, since it
  // would then decide an image's bits. Integers always sum the padding, since their correction is for whole
  // columns.
  void skip_padding_if_it_pays() {
    constexpr int64_t kMostTaps = 64;
    constexpr double kLargestShare = 0.8;
    constexpr int64_t kFewestPixels = 24;
    if (form_.op.transposed || form_.has_codes || form_.depth > kMostTaps * form_.tap_depth) return;
    const std::span spatial = std::span(axes_).subspan(1);
    double share = 1;
    int64_t zones = 1;
    for (WindowAxis& axis : spatial) {
      const auto [own_share, own_zones] = axis.gain_from_skipping();
      share *= own_share;
      zones *= own_zones;
    }
    const int64_t pixels = count_of(place_counts()) / axes_[0].places();
    if (share <= kLargestShare && (zones == 1 || pixels >= kFewestPixels * zones))
      std::ranges::for_each(spatial, &WindowAxis::skip_padding);
  }

  void choose_tiles() {
    // An inlined convolution wants large regions, since each has a halo or reads the weights again.
    const int64_t pixel_bytes = padded(form_.tap_depth) * input_.layout().memory.element_bits / 8;
    const int64_t region_rows = std::clamp(region_bytes() / pixel_bytes, kStripRows, 16 * kUsualRows);
    if (form_.is_pointwise() && form_.op.groups == 1 &&
        input_.would_inline({place_counts(), form_.tap_depth})) {
      cut_for_threads(region_rows, 2);
      if (input_.would_inline(reading())) return;
    }
    constexpr int64_t kCachedPatchWords = 1 << 16;
    constexpr int64_t kLargestPatchWords = 1 << 22;
    int64_t rows = kUsualRows;
    cut(rows, form_.columns);
    while (rows > 1 &&
           patch_.words() > (tile_rows() > 2 * kStripRows ? kCachedPatchWords : kLargestPatchWords))
      cut(rows = std::min(rows - 1, ceil_div(tile_rows(), 2)), form_.columns);
    cut_for_threads(rows, 4);
  }

  // Cutting the rows has more tiles read the same weights, and cutting the columns the same patch.
  void cut_for_threads(int64_t rows, int64_t tiles_per_thread) {
    constexpr int64_t kLeastWork = 1 << 18;  // Multiply-adds; less would not repay waking a thread.
    constexpr int64_t kBriefWork = 1 << 23;  // So little cannot keep the other threads waiting long.
    const int64_t wanted = threads() == 1 ? 1 : tiles_per_thread * threads();
    const int64_t results = count_of(place_counts()) * padded(form_.columns) * form_.op.groups;
    int64_t columns = form_.columns;
    for (cut(rows, columns); tile_count() < wanted; cut(rows, columns)) {
      const int64_t own = tile_rows() * columns_.piece;
      const bool is_even = tile_count() % threads() == 0 && tile_count() * own <= results + results / 12;
      if (own * form_.depth < (is_even ? kBriefWork : 2 * kLeastWork)) break;
      if (columns_.piece > std::max(2 * kPanel, tile_rows()) && columns > 2 * kPanel) {
        columns = std::min(columns - 1, ceil_div(columns_.piece, 2));
      } else if (tile_rows() >= kStripRows) {
        rows = std::min(rows - 1, ceil_div(tile_rows(), 2));
      } else {
        break;
      }
    }
  }

  // Makes boxes of whole lines where `rows` allows, and lays out their patches.
  void cut(int64_t rows, int64_t columns) {
    columns_ = Partition::even(form_.columns, columns, kPanel);
    tile_counts_ = {0, 0, 0, 0, form_.op.groups, columns_.count()};
    for (size_t axis = kPixelAxes; axis-- > 0;) {
      WindowAxis& along = axes_[axis];
      along.cut(rows, axis == kLineAxis && rows % kStripRows == 0 ? kStripRows : 1, patch_.is_in_place());
      rows = std::max<int64_t>(rows / along.longest_piece(), 1);
      tile_counts_[axis] = std::ssize(along.pieces());
    }
    patch_.lay_out(input_.layout().strides);
  }

  void convolve(const Box& places, int64_t group, Range columns, const Image& to, const Tile& tile) const {
    const Range channels{group * form_.tap_depth, form_.tap_depth};
    const Image input = input_.read({reach_of(places), channels}, tile);
    Windows windows{.patch = patch_.fill(places, input, channels, tile.scratch),
                    .row_step = patch_.row_step(),
                    .zero = patch_.zero(input)};
    const Partition blocks = Partition::even(columns.size, kBlockColumns, kPanel);
    for (const DepthBlocks::Zone& zone : depth_blocks_.zones()) {
      Box own;
      std::ranges::transform(places, zone.places, own.begin(), overlap);
      if (count_of(extents_of(own)) == 0) continue;
      windows.offsets =
          patch_.locate_windows(own, reinterpret_cast<int64_t*>(tile.scratch + offsets_offset_));
      const PixelRuns results = results_of(own, to, zone.residue);
      for (int64_t block = 0; block < blocks.count(); ++block) {
        const int64_t first = group * form_.columns + columns.begin + blocks[block].begin;
        multiply(windows, zone, {first, blocks[block].size}, results, tile);
      }
    }
  }

  // Sums and finishes some of a tile's output channels.
  void multiply(Windows windows, const DepthBlocks::Zone& zone, Range channels, const PixelRuns& results,
                const Tile& tile) const {
    const Grid::Cell cell{.rows = {0, std::ssize(windows.offsets)}, .columns = channels};
    // After the last block come the columns to the right, if the group has any.
    const bool moves_right = channels.begin % form_.columns + channels.size < form_.columns;
    const std::span<const DepthBlocks::Block> blocks = depth_blocks_.blocks_of(zone);
    for (size_t index = 0; index < blocks.size(); ++index) {
      const bool is_last = index + 1 == blocks.size();
      const DepthBlocks::Block& next = blocks[is_last ? 0 : index + 1];
      windows.segments = depth_blocks_.segments_of(blocks[index]);
      microkernel_->pack({.cell = cell,
                          .depth = blocks[index].rows,
                          .is_first = index == 0,
                          .sums_stride = padded(channels.size),
                          .next_depth = {next.rows.begin, next.depth},
                          .next_column = channels.begin + (is_last && moves_right ? channels.size : 0),
                          .windows = windows},
                         tile);
      if (is_last) return multiply_and_finish(cell, results, index > 0, tile);
      microkernel_->multiply({cell.rows, tile.scratch + sums_offset_}, tile);
    }
  }

  // The last block goes a strip at a time, so that the epilogue finds the sums in L1. Where post-ops can do
  // all of the epilogue, they do, and the rows need no strips.
  void multiply_and_finish(const Grid::Cell& cell, const PixelRuns& results, bool has_earlier_sums,
                           const Tile& tile) const {
    const Range channels = cell.columns;
    const Matrix all_sums = Matrix::of_floats(tile.scratch + sums_offset_, padded(channels.size));
    const auto post_ops = [&](Range rows) {
      return traits_.takes_post_ops && channels.size % kPanel == 0 ? post_ops_for(results, rows, channels)
                                                                   : PostOps();
    };
    if (const PostOps all = post_ops(cell.rows); all.to)
      return microkernel_->multiply(
          {cell.rows, all_sums.floats(), all, 0, 1, upcoming_for(results, cell.rows, channels)}, tile);

    const Partition strips = Partition::even(cell.rows.size, traits_.strip_rows, traits_.row_unit);
    for (int64_t index = 0, count = strips.count(); index < count; ++index) {
      const Range rows = strips[index];
      const Matrix sums = all_sums.at(has_earlier_sums ? rows.begin : 0, 0);  // Else it reuses the first's.
      const Strip strip{rows,  sums.floats(), post_ops(rows),
                        index, count,         upcoming_for(results, rows, channels)};
      microkernel_->multiply(strip, tile);
      if (!strip.post_ops.to) run_epilogue(results, rows, channels, sums, tile);
    }
  }

  std::unique_ptr<Microkernel> microkernel_;
  Patch patch_;
  MicrokernelTraits traits_{};
  Partition columns_;
  ir::Extents tile_counts_;  // Along the pixel axes, the groups and the columns.
  DepthBlocks depth_blocks_;
  int64_t sums_offset_ = 0;
  int64_t offsets_offset_ = 0;
};

}  // namespace

KernelPointer make_direct_conv(const KernelContext& context, const ConvForm& form) {
  return std::make_unique<DirectKernel>(context, form);
}

}  // namespace tilefuse::cpu
