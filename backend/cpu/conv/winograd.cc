// A 3 x 3 convolution by Winograd's F(4 x 4, 3 x 3), in a quarter of the multiplications. A tile transforms a
// box of cells, and then takes the output channels a block at a time. It transforms the weights as it goes,
// in L1: stored transformed, they would be four times as large, and slower to fetch than they are to compute.
#include <fmt/format.h>

#include <cmath>

#include "backend/cpu/conv/conv_kernel.h"

namespace tilefuse::cpu {
namespace {

using winograd::kColumns;
using winograd::kDepth;
using winograd::kOutputSide;
using winograd::kTerms;
using winograd::Upcoming;

constexpr size_t kDownAxis = kLineAxis - 1;
constexpr int64_t kTaps = 9;
constexpr int64_t kStripCells = 12;  // Their outputs stay in L1 for the epilogue.

// The lines of a region of the first image in it, if they are dense enough to be worth fetching whole.
Upcoming lines_of(const Image& image, const Region& region) {
  const int64_t bytes = image.memory.element_bits / 8;
  if (image.memory.column_stride != 1 || image.strides[kLineAxis] > 2 * region.channels.size) return {};
  return {image.at(corner_of(region.pixels), region.channels.begin).data,
          region.pixels[kLineAxis].size * image.strides[kLineAxis] * bytes, image.strides[kDownAxis] * bytes,
          region.pixels[kDownAxis].size};
}

Upcoming share_of(const Upcoming& all, int64_t part, int64_t parts) {
  const Range runs = Range{0, all.runs}.share(part, parts);
  return {all.data + runs.begin * all.run_stride, all.run_bytes, all.run_stride, runs.size};
}

class WinogradKernel final : public ConvKernel {
 public:
  WinogradKernel(const KernelContext& context, const ConvForm& form)
      : ConvKernel(context, form), is_weight_ready_(weight_.is_packed() && weight_.is_plain_float()) {}

  void run(const Tile& tile) const override {
    const Region cells = grid_[tile.index];
    const Region reach{reach_of(outputs_of(cells.pixels)), {0, form_.tap_depth}};
    const Operands operands{cells.pixels, read_pixels(reach, tile), reach.pixels};
    for_each_strip(operands, [&](const Box& /*strip*/, const winograd::Cells& pixels, int64_t first) {
      simd().convolving.transform_inputs(pixels, tile.scratch + inputs_offset_ + first * kDepth,
                                         term_stride_);
    });
    const Partition blocks{cells.channels.size, kColumns};
    for (int64_t block = 0; block < blocks.count(); ++block) {
      const Range columns{cells.channels.begin + blocks[block].begin, blocks[block].size};
      const winograd::Weights weights = weights_of(columns, tile);
      multiply(cells, block, weights, tile);
      finish(operands, columns, weights, tile);
    }
  }

  std::string describe_tile() const override {
    return fmt::format("{}x{}, Winograd", count_of(grid_.piece()) * kOutputSide * kOutputSide,
                       std::min(grid_.channels.piece, form_.columns));
  }

 private:
  struct Operands {
    Box cells;
    Image input;
    Box reach;
  };

  Work divide(const ir::Evaluation& tensors) override {
    ScratchLayout scratch = bind_tensors(tensors);
    choose_tiles();
    Pixel places = grid_.piece();
    places[kDownAxis] *= kOutputSide;
    places[kLineAxis] *= kOutputSide;
    plan_pixels(reading_for(places, form_.tap_depth, static_cast<double>(grid_.channels.count())), scratch);

    // An odd number of cache lines, so that a cell's terms do not compete for one set.
    static_assert(kDepth == kColumns);
    term_stride_ = count_of(grid_.piece()) * kDepth + kPanel;
    inputs_offset_ = scratch.take(ceil_div(form_.tap_depth, kDepth) * kTerms * term_stride_);
    sums_offset_ = scratch.take(kTerms * term_stride_);
    // The weights' terms and the outputs take turns.
    static_assert(kStripCells * kOutputSide * kOutputSide <= winograd::kSide * kDepth);
    cached_offset_ = scratch.take(winograd::kSide * kDepth * kColumns);
    weights_offset_ = scratch.take(is_weight_ready_ ? 0 : round_up(form_.depth, kStep) * kColumns);
    decode_offset_ = scratch.take(weight_.decode_scratch_floats(kPanel));
    return {.tiles = {grid_.count()}, .scratch_floats = scratch.size()};
  }

  // Tries boxes of cells whose terms fit in L2, with the columns in more and more parts.
  void choose_tiles() {
    constexpr int64_t kFewestCells = 32;
    constexpr int64_t kMostCells = 72;
    constexpr int64_t kMoreCuts = 2;
    Pixel cells = place_counts();
    cells[kDownAxis] = ceil_div(cells[kDownAxis], kOutputSide);
    cells[kLineAxis] = ceil_div(cells[kLineAxis], kOutputSide);
    const int64_t cell_bytes = kTerms * (form_.tap_depth + kColumns) * kFloatBytes;
    const int64_t most = std::clamp(l2_cache_bytes() * 5 / 8 / cell_bytes, kFewestCells, kMostCells);
    double least = INFINITY;
    const auto consider = [&](RegionGrid grid) {
      for (int64_t parts = 1; parts < int64_t{2} * threads(); parts *= 2) {
        grid.channels = Partition::even(form_.columns, ceil_div(form_.columns, parts), kColumns);
        if (const double cost = cost_of(grid, count_of(cells)); cost < least)
          std::tie(least, grid_) = std::pair(cost, grid);
      }
    };
    for (int64_t cuts = 0; cuts <= kMoreCuts; ++cuts) {
      const Partition line = Partition::even(
          cells[kLineAxis], ceil_div(cells[kLineAxis], ceil_div(cells[kLineAxis], most) + cuts));
      for (int64_t lines = std::min(most / line.piece, count_of(cells) / line.extent); lines > 0; --lines) {
        RegionGrid grid =
            RegionGrid::of({cells[0], 1, cells[kDownAxis], 1}, form_.columns, lines, form_.columns);
        grid.pixels[kLineAxis] = line;
        consider(grid);
      }
    }
  }

  // In cycles for each input channel, of the busiest thread. Each tile transforms its weights and its inputs
  // anew.
  double cost_of(const RegionGrid& grid, int64_t all_cells) const {
    constexpr double kProducts = 18;  // These are for one panel, of one cell where they have any.
    constexpr double kWeights = 100;
    constexpr double kInputs = 150;
    constexpr double kShortLines = 1.02;  // Memory comes faster in long runs.
    const auto count = static_cast<double>(grid.count());
    const auto panels = static_cast<double>(ceil_div(std::min(grid.channels.piece, form_.columns), kPanel));
    // Threads even out many tiles, but of a few they wait for the largest.
    const bool is_even = threads() == 1 || grid.count() >= int64_t{8} * threads();
    const double cells = is_even ? static_cast<double>(all_cells * grid.channels.count()) / count
                                 : static_cast<double>(count_of(grid.piece()));
    const double turns = is_even ? count / threads() : std::ceil(count / threads());
    return turns * (panels * (cells * kProducts + kWeights) + cells * kInputs / kPanel) *
           std::pow(kShortLines, std::min<int64_t>(grid.pixels[kLineAxis].count(), 4));
  }

  Box outputs_of(Box cells) const {
    for (const size_t axis : {kDownAxis, kLineAxis})
      cells[axis] = overlap({cells[axis].begin * kOutputSide, cells[axis].size * kOutputSide},
                            {0, axes_[axis].places()});
    return cells;
  }

  // Visits a few cells of one line at a time, with their pixels and the number of cells before them.
  void for_each_strip(const Operands& operands, const auto& visit) const {
    const auto& [cells, input, reach] = operands;
    const auto corner = [&](size_t axis, int64_t cell) {
      return cell * kOutputSide + axes_[axis].taps().front().shift - reach[axis].begin;
    };
    const Partition strips = Partition::even(cells[kLineAxis].size, kStripCells);
    int64_t done = 0;
    for (int64_t image = cells[0].begin; image < cells[0].begin + cells[0].size; ++image) {
      const float* data = input.at({image, 0, reach[kDownAxis].begin, reach[kLineAxis].begin}, 0).floats();
      for (int64_t line = cells[kDownAxis].begin; line < cells[kDownAxis].begin + cells[kDownAxis].size;
           ++line) {
        for (int64_t index = 0; index < strips.count(); ++index) {
          const Range strip{cells[kLineAxis].begin + strips[index].begin, strips[index].size};
          visit(Box{{{image, 1}, {0, 1}, {line, 1}, strip}},
                winograd::Cells{data, input.strides[kDownAxis], input.strides[kLineAxis],
                                corner(kDownAxis, line), corner(kLineAxis, strip.begin),
                                reach[kDownAxis].size, reach[kLineAxis].size, strip.size, form_.tap_depth},
                std::exchange(done, done + strip.size));
        }
      }
    }
  }

  winograd::Weights weights_of(Range columns, const Tile& tile) const {
    const OperandMatrix b = weight_.at({});
    const int64_t panels = ceil_div(columns.size, kPanel);
    const int64_t tap_stride = form_.tap_depth * kPanel;
    if (is_weight_ready_)
      return {b.codes().at(0, columns.begin).floats(), tap_stride, b.codes().panel_stride, panels};
    float* decoded = tile.scratch + weights_offset_;
    const int64_t panel_stride = round_up(form_.depth, kStep) * kPanel;
    b.decode_panels({0, form_.depth}, columns, decoded, panel_stride, tile.scratch + decode_offset_);
    return {decoded, tap_stride, panel_stride, panels};
  }

  // Meanwhile it fetches the tile's outputs, and the next weights or, if those stay in the cache, the next
  // inputs.
  void multiply(const Region& cells, int64_t block, const winograd::Weights& weights,
                const Tile& tile) const {
    const Partition depth{form_.tap_depth, kDepth};
    const int64_t parts = depth.count();
    const int64_t blocks = ceil_div(cells.channels.size, kColumns);
    const bool streams_weights =
        is_weight_ready_ && form_.depth * form_.columns * kFloatBytes > region_bytes() / 2;
    const Upcoming outputs =
        block == 0 ? lines_of(output_, {outputs_of(cells.pixels), cells.channels}) : Upcoming();
    Upcoming inputs;
    if (!streams_weights && !input_.is_computed() && tile.index + 1 < grid_.count())
      inputs = lines_of(input_.layout(),
                        {reach_of(outputs_of(grid_[tile.index + 1].pixels)), {0, form_.tap_depth}});

    for (int64_t part = 0; part < parts; ++part) {
      winograd::Block own{.inputs = tile.scratch + inputs_offset_ + part * kTerms * term_stride_,
                          .weights = weights,
                          .sums = tile.scratch + sums_offset_,
                          .term_stride = term_stride_,
                          .cells = count_of(extents_of(cells.pixels)),
                          .depth = depth[part].size,
                          .continues = part > 0,
                          .scratch = tile.scratch + cached_offset_,
                          .upcoming = {share_of(inputs, block * parts + part, blocks * parts),
                                       share_of(outputs, part, parts)}};
      own.weights.data += part * kDepth * kPanel;
      if (streams_weights) {
        const float* next =
            part + 1 < parts ? own.weights.data + kDepth * kPanel : weights.data + 2 * weights.panel_stride;
        own.upcoming[0] = {reinterpret_cast<const std::byte*>(next), kDepth * kPanel * kFloatBytes,
                           weights.tap_stride * kFloatBytes, kTaps * weights.panels};
      }
      simd().convolving.multiply_terms(own);
    }
  }

  void finish(const Operands& operands, Range columns, const winograd::Weights& weights,
              const Tile& tile) const {
    for_each_strip(operands, [&](const Box& strip, const winograd::Cells& pixels, int64_t first) {
      const Box outputs = outputs_of(strip);
      const int64_t width = outputs[kLineAxis].size;
      float* sums = tile.scratch + cached_offset_;
      simd().convolving.transform_sums(tile.scratch + sums_offset_ + first * kColumns, term_stride_, pixels,
                                       weights, sums, width);
      run_epilogue(results_of(outputs, output_), {0, outputs[kDownAxis].size * width}, columns,
                   Matrix::of_floats(sums, kColumns), tile);
    });
  }

  bool is_weight_ready_;
  RegionGrid grid_;  // Of cells.
  int64_t term_stride_ = 0;
  int64_t inputs_offset_ = 0;
  int64_t sums_offset_ = 0;
  int64_t cached_offset_ = 0;
  int64_t weights_offset_ = 0;
  int64_t decode_offset_ = 0;
};

}  // namespace

KernelPointer make_winograd_conv(const KernelContext& context, const ConvForm& form) {
  return std::make_unique<WinogradKernel>(context, form);
}

}  // namespace tilefuse::cpu
