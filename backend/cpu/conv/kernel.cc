// A convolution is a product whose rows are pixels and whose columns are output channels. A tile takes a box
// of pixels. It copies the patch of the input under that box into scratch memory, padded, with its channels
// last and the prologue applied. The inner loop then reads every window where it lies in the patch, so
// nothing is copied once for each tap. An input that needs none of this is its own patch.
#include "ir/ops/convolution.h"

#include <fmt/format.h>

#include "backend/cpu/conv/windows.h"
#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/matmul/panels.h"
#include "backend/cpu/matmul/register_epilogue.h"
#include "backend/cpu/prefetch.h"
#include "backend/cpu/vector_program.h"

namespace tilefuse::cpu {
namespace {

// The batch and three spatial axes, of which the leading ones may be 1 long.
constexpr size_t kPixelAxes = 4;
constexpr size_t kLineAxis = kPixelAxes - 1;
template <class T>
using ByAxis = std::array<T, kPixelAxes>;

// Whole tiles of registers, and whole panels if the pixels lie in the lanes.
constexpr int64_t kStripRows = 48;
constexpr int64_t kMostRows = 8 * kStripRows;
constexpr int64_t kBlockColumns = 4 * kPanel;
constexpr int64_t kBlockDepth = 2 * kSumLength;

// [batch, channels, spatial...] as [pixel axes..., channels].
ir::TensorView by_pixel(const ir::TensorView& view) {
  ir::TensorView result = view;
  result.shape = {view.shape[0], 1, 1, 1, view.shape[1]};
  result.strides = {view.strides[0], 0, 0, 0, view.strides[1]};
  for (size_t back = 1; back + 2 <= view.rank(); ++back) {
    result.shape[kPixelAxes - back] = view.shape[view.rank() - back];
    result.strides[kPixelAxes - back] = view.strides[view.rank() - back];
  }
  return result;
}

int64_t count_of(const ByAxis<Range>& box) {
  return std::ranges::fold_left(box, int64_t{1}, [](int64_t count, Range side) { return count * side.size; });
}

// Pixels by channels that a program reads and writes.
struct Rectangle {
  ProgramInputs inputs;
  Matrix output;
  int64_t rows;
  int64_t columns;

  // Puts the pixels in the lanes.
  void transpose() {
    for (Matrix& input : inputs.matrices()) input = input.transposed();
    output = output.transposed();
    std::swap(rows, columns);
  }
  void run(const VectorProgram& program, float* scratch) const {
    program.run(inputs, rows, columns, output, scratch);
  }
};

// How the channels fall into products. Those of a depthwise convolution are all one, with a depth of one a
// tap.
struct Groups {
  Groups(const ir::Conv& op, const ir::Extents& weight)
      : tap_depth(weight[0] / ir::Extents(op.window).product()),
        is_depthwise(op.groups > 1 && tap_depth == 1 && weight[1] == op.groups),
        count(is_depthwise ? 1 : op.groups),
        columns(weight[1] / count),
        panels(ceil_div(columns, kPanel)),
        panel_floats(weight[0] * kPanel) {}

  int64_t tap_depth;
  bool is_depthwise;
  int64_t count;
  int64_t columns;  // This and the panels are those of one group.
  int64_t panels;
  int64_t panel_floats;
};

class ConvKernel final : public TiledKernel {
 public:
  ConvKernel(const KernelContext& context, const ir::Conv& op, const ir::Type& weight)
      : TiledKernel(context),
        op_(op),
        groups_(op, ir::evaluate(weight.shape, {})),
        is_packed_(context.plan.layout_of(context.step.inputs[1]) == kPanelLayout),
        is_weight_ready_(is_packed_ && weight.element == ElementType::kFloat32),
        prologue_(op.prologue, context.simd),
        epilogue_(op.epilogue, context.simd),
        leading_(op.epilogue),
        results_(1 + context.step.inputs.size() - ir::Conv::operand_count()) {
    for (size_t axis = 0; axis < op.window.size(); ++axis) axes_[first_spatial_axis() + axis] = {op, axis};
  }

  void run(const Tile& tile) const override {
    if (tile.phase == kConvertWeight) return convert_panel(tile);
    const ir::Extents index = ir::index_at(tile_counts_, tile.index);
    Part part{.group = index[kPixelAxes], .columns = columns_[index.back()]};
    for (size_t axis = 0; axis < kPixelAxes; ++axis) part.places[axis] = axes_[axis].pieces()[index[axis]];
    const float* patch = patch_of(part, tile.scratch);

    for (const Residue& residue : residues_) {
      const Pixels pixels = pixels_of(part.places, residue);
      std::array<int64_t, kMostRows> offsets;
      const GatheredProduct product{.a = patch, .rows = locate_windows(pixels.places, offsets)};
      if (product.rows.empty()) continue;
      const Partition blocks{part.columns.size, kBlockColumns};
      for (int64_t block = 0; block < blocks.count(); ++block)
        multiply(product, part, blocks[block], pixels, tile);
    }
  }

  std::string describe_tile() const override {
    return fmt::format("{}x{}{}", tile_rows(), std::min(columns_.piece, columns_.extent),
                       groups_.is_depthwise ? ", depthwise" : "");
  }

 private:
  enum Phase : size_t { kConvertWeight, kMultiply };

  // Terms that are summed in registers. The op alone decides where blocks end, so tiles never change the
  // bits.
  struct Block {
    Range segments;
    int64_t depth;
    int64_t b_offset;
  };
  struct Residue {
    ir::Extents by_axis;
    Range blocks;
  };
  // A tile's share of the work.
  struct Part {
    ByAxis<Range> places{};
    int64_t group;
    Range columns;  // Within the group.
  };
  // The rows of a product: a box of places, at one residue.
  struct Pixels {
    ByAxis<Range> places;
    const Residue& residue;
    size_t run_axis = kLineAxis;  // A step along this axis leads from one row to the next,
    int64_t run_length = 1;       // in every result, within runs of so many.
  };

  size_t first_spatial_axis() const { return kPixelAxes - op_.window.size(); }
  int64_t tile_rows() const {
    return std::ranges::fold_left(
        axes_, int64_t{1}, [](int64_t rows, const WindowAxis& axis) { return rows * axis.pieces().piece; });
  }
  int64_t tile_count() const { return tile_counts_.product(); }

  Work divide(const ir::Evaluation& tensors) override {
    bind_tensors(tensors);
    choose_tiles();
    list_segments();

    ScratchLayout scratch;
    scratch.take(std::max(prologue_.scratch_floats(), epilogue_.scratch_floats()));
    sums_offset_ = scratch.take(tile_rows() * kBlockColumns);
    patch_offset_ = scratch.take(is_in_place_ ? 0 : patch_floats_);
    const int64_t panels_to_convert = is_weight_ready_ ? 0 : groups_.count * groups_.panels;
    return {.tiles = {panels_to_convert, tile_count()},
            .scratch_floats = scratch.size(),
            .workspace_floats = panels_to_convert * groups_.panel_floats};
  }

  void bind_tensors(const ir::Evaluation& tensors) {
    x_ = by_pixel(tensors.inputs[0]);
    w_ = tensors.inputs[1];
    if (is_packed_) w_ = panel_view(kPanelLayout, w_.type, w_.shape, w_.data);
    results_[0] = by_pixel(tensors.output());
    for (size_t i = 1; i < results_.size(); ++i)
      results_[i] = by_pixel(tensors.inputs[i + 1].broadcast_to(tensors.output().shape));

    for (size_t axis = 0; axis < kPixelAxes; ++axis) {
      int64_t own_length = x_.shape[axis];
      int64_t pad = 0;
      if (axis >= first_spatial_axis()) {
        own_length = op_.lengths[axis - first_spatial_axis()].evaluate(tensors.symbols);
        pad = op_.pads[axis - first_spatial_axis()].evaluate(tensors.symbols);
      }
      const int64_t length = results_[0].shape[axis];
      axes_[axis].bind(x_.shape[axis], length, pad, /*repeats=*/own_length != length);
    }
    const bool has_whole_lanes = !groups_.is_depthwise || groups_.columns % kPanel == 0;
    is_in_place_ = op_.prologue.empty() && x_.type == ElementType::kFloat32 && has_whole_lanes &&
                   (x_.strides.back() == 1 || x_.shape.back() == 1) &&
                   std::ranges::none_of(axes_, &WindowAxis::reads_padding);
  }

  // Cutting the rows has more tiles read the same weights, and cutting the columns the same patch.
  void choose_tiles() {
    constexpr int64_t kCachedPatchFloats = 1 << 16;
    constexpr int64_t kLargestPatchFloats = 1 << 22;
    constexpr int64_t kLeastWork = 1 << 18;  // Multiply-adds; less would not repay waking a thread.
    int64_t rows = kMostRows;
    // A depthwise patch has the channels of just one block of columns.
    int64_t columns = groups_.is_depthwise ? kBlockColumns : groups_.columns;
    const auto cut_again = [&](int64_t& size, int64_t current) {
      size = std::min(size - 1, ceil_div(current, 2));
      cut(rows, columns);
    };
    cut(rows, columns);
    while (rows > 1 &&
           patch_floats_ > (tile_rows() > 2 * kStripRows ? kCachedPatchFloats : kLargestPatchFloats))
      cut_again(rows, tile_rows());

    const int64_t wanted = threads() == 1 ? 1 : 4 * threads();
    while (tile_count() < wanted && tile_rows() * columns_.piece * w_.shape[0] >= 2 * kLeastWork) {
      if (columns_.piece > std::max(kBlockColumns, tile_rows()) && columns > kBlockColumns) {
        cut_again(columns, columns_.piece);
      } else if (tile_rows() >= kStripRows) {
        cut_again(rows, tile_rows());
      } else {
        break;
      }
    }
  }

  // Makes boxes of whole lines where `rows` allows, and lays out their patches.
  void cut(int64_t rows, int64_t columns) {
    columns_ = Partition::even(groups_.columns, columns, std::min(kBlockColumns, padded(groups_.columns)));
    tile_counts_ = {0, 0, 0, 0, groups_.count, columns_.count()};
    patch_floats_ = groups_.is_depthwise ? columns_.piece : groups_.tap_depth;
    for (size_t axis = kPixelAxes; axis-- > 0;) {
      WindowAxis& along = axes_[axis];
      along.cut(rows, axis == kLineAxis && rows % kStripRows == 0 ? kStripRows : 1, is_in_place_);
      rows = along.pieces().count() == 1 ? rows / along.pieces().piece : 1;
      tile_counts_[axis] = along.pieces().count();
      slot_strides_[axis] = is_in_place_ ? x_.strides[axis] : patch_floats_;
      // In place, only what the taps read takes room in the cache.
      patch_floats_ *= is_in_place_ ? std::min(along.slots(), along.pieces().piece * std::ssize(along.taps()))
                                    : along.slots();
    }
  }

  void list_segments() {
    ir::Extents residue_counts;
    ir::Extents window;
    for (const WindowAxis& axis : axes_) {
      residue_counts.push_back(axis.residues());
      window.push_back(std::ssize(axis.taps()));
    }
    residues_.clear();
    blocks_.clear();
    segments_.clear();
    ir::for_each_index(residue_counts, [&](const ir::Extents& residue) {
      Residue& entry = residues_.emplace_back(residue, Range{std::ssize(blocks_), 0});
      const auto for_each_tap = [&](const auto& visit) {
        int64_t b_offset = 0;
        ir::for_each_index(window, [&](const ir::Extents& tap) {
          bool belongs = true;
          int64_t a_offset = 0;
          for (size_t axis = 0; axis < kPixelAxes; ++axis) {
            belongs &= axes_[axis].taps()[tap[axis]].residue == residue[axis];
            a_offset += axes_[axis].slot_of_tap(tap[axis]) * slot_strides_[axis];
          }
          if (belongs) visit(Segment{a_offset, b_offset, groups_.tap_depth});
          b_offset += groups_.tap_depth * kPanel;
        });
      };
      int64_t depth = 0;
      for_each_tap([&](const Segment& tap) { depth += tap.depth; });
      const int64_t block_depth = Partition::even(depth, kBlockDepth, kPanel).piece;
      blocks_.push_back({{std::ssize(segments_), 0}, 0, 0});  // Even with no taps, the sums must be cleared.
      for_each_tap([&](const Segment& tap) { append(tap, block_depth); });
      entry.blocks.size = std::ssize(blocks_) - entry.blocks.begin;
    });
  }

  // Adds terms to the last block, and to new ones once that is full.
  void append(Segment terms, int64_t block_depth) {
    while (terms.depth > 0) {
      if (blocks_.back().depth == block_depth) blocks_.push_back({{std::ssize(segments_), 0}, 0, 0});
      Block& block = blocks_.back();
      if (block.depth == 0) block.b_offset = terms.b_offset;
      const auto leads_to_terms = [&](const Segment& last) {
        return last.a_offset + last.depth == terms.a_offset &&
               last.b_offset + last.depth * kPanel == terms.b_offset;
      };
      if (block.depth == 0 || groups_.is_depthwise || !leads_to_terms(segments_.back())) {
        segments_.push_back({terms.a_offset, terms.b_offset, 0});
        ++block.segments.size;
      }
      const int64_t taken = std::min(terms.depth, block_depth - block.depth);
      segments_.back().depth += taken;
      block.depth += taken;
      terms = {terms.a_offset + taken, terms.b_offset + taken * kPanel, terms.depth - taken};
    }
  }

  void convert_panel(const Tile& tile) const {
    const Matrix first = matrix_at(w_, ir::Extents());
    const PanelRow weight = is_packed_ ? PanelRow{first, groups_.panel_floats} : PanelRow::of_matrix(first);
    const Range columns = Partition{groups_.columns, kPanel}[tile.index % groups_.panels];
    simd().load(weight.at(0, tile.index / groups_.panels * groups_.columns + columns.begin), w_.shape[0],
                columns.size, tile.workspace + tile.index * groups_.panel_floats, kPanel);
  }

  const float* patch_of(const Part& part, float* scratch) const {
    const Range channels =
        groups_.is_depthwise ? part.columns : Range{part.group * groups_.tap_depth, groups_.tap_depth};
    Matrix source = matrix_at(x_, ir::Extents()).at(0, channels.begin);
    if (!is_in_place_) {
      copy_patch(part.places, 0, source, channels.size, scratch + patch_offset_, scratch);
      return scratch + patch_offset_;
    }
    for (size_t axis = 0; axis < kPixelAxes; ++axis)
      source = source.moved(axes_[axis].run(0, part.places[axis]).first * x_.strides[axis]);
    return source.floats();
  }

  // Fills the slots along `axis` and the axes after it. `source` is the input at position 0 of all those.
  void copy_patch(const ByAxis<Range>& places, size_t axis, const Matrix& source, int64_t channels,
                  float* patch, float* scratch) const {
    const int64_t stride = slot_strides_[axis];
    for (size_t index = 0; index < axes_[axis].run_count(); ++index) {
      const auto [slots, first, step, inside] = axes_[axis].run(index, places[axis]);
      float* start = patch + slots.begin * stride;
      float* to = std::fill_n(start, inside.begin * stride, 0.0F);
      std::fill(to + inside.size * stride, start + slots.size * stride, 0.0F);
      if (inside.size == 0) continue;

      Matrix from = source.moved((first + inside.begin * step) * x_.strides[axis]);
      from.row_stride = step * x_.strides[axis];
      if (axis == kLineAxis) {
        Rectangle line{{from, {}, {}}, Matrix::of_floats(to, stride), inside.size, channels};
        if (channels < kPanel && from.row_stride == 1) line.transpose();
        line.run(prologue_, scratch);
      } else {
        for (int64_t slot = 0; slot < inside.size; ++slot)
          copy_patch(places, axis + 1, from.at(slot, 0), channels, to + slot * stride, scratch);
      }
    }
  }

  int64_t place_stride(const ir::TensorView& result, size_t axis) const {
    return result.strides[axis] * axes_[axis].period();
  }

  Pixels pixels_of(const ByAxis<Range>& places, const Residue& residue) const {
    Pixels pixels{places, residue};
    for (size_t axis = 0; axis < kPixelAxes; ++axis)
      pixels.places[axis] = axes_[axis].with_residue(places[axis], residue.by_axis[axis]);
    for (size_t axis = kPixelAxes; axis-- > 0;) {
      if (pixels.run_length == 1) pixels.run_axis = axis;
      const auto continues = [&](const ir::TensorView& result) {
        return place_stride(result, axis) == pixels.run_length * place_stride(result, pixels.run_axis);
      };
      if (pixels.places[axis].size > 1 && !std::ranges::all_of(results_, continues)) break;
      pixels.run_length *= pixels.places[axis].size;
    }
    return pixels;
  }

  // Where the window of each place starts in the patch.
  std::span<const int64_t> locate_windows(const ByAxis<Range>& places, std::span<int64_t> offsets) const {
    if (count_of(places) == 0) return {};
    offsets[0] = 0;
    int64_t count = 1;
    for (size_t axis = kPixelAxes; axis-- > 0;) {
      const int64_t stride = axes_[axis].slots_per_place() * slot_strides_[axis];
      for (int64_t place = 1; place < places[axis].size; ++place) {
        for (int64_t row = 0; row < count; ++row)
          offsets[place * count + row] = offsets[row] + place * stride;
      }
      count *= places[axis].size;
    }
    return offsets.first(count);
  }

  // Sums and finishes some of a tile's columns. `product` comes with its windows.
  void multiply(GatheredProduct product, const Part& part, Range own_columns, const Pixels& pixels,
                const Tile& tile) const {
    const int64_t column = part.columns.begin + own_columns.begin;
    const float* weight = is_weight_ready_ ? reinterpret_cast<const float*>(w_.data) : tile.workspace;
    product.panels = ceil_div(own_columns.size, kPanel);
    product.b = weight + (part.group * groups_.panels + column / kPanel) * groups_.panel_floats;
    product.b_stride = groups_.panel_floats;
    product.c = tile.scratch + sums_offset_;
    product.c_stride = padded(own_columns.size);

    const std::span<const Block> blocks = slice(std::span(blocks_), pixels.residue.blocks);
    for (size_t index = 0; index < blocks.size(); ++index) {
      // After the last block come the columns to the right, if there are any.
      const bool is_last = index + 1 == blocks.size();
      const bool moves_right = is_last && column + kBlockColumns < groups_.columns;
      const Block& next = blocks[is_last ? 0 : index + 1];
      product.segments = slice(std::span(segments_), blocks[index].segments);
      product.accumulate = index > 0;
      product.next = product.b + (moves_right ? product.panels * product.b_stride : 0) + next.b_offset;
      product.next_floats = next.depth * kPanel;
      if (!is_last) sum(product);
    }
    sum_and_finish(product, {part.group * groups_.columns + column, own_columns.size}, pixels, tile.scratch);
  }

  void sum(const GatheredProduct& product) const {
    (groups_.is_depthwise ? simd().multiply_depthwise : simd().multiply_gathered)(product);
  }

  // The last block goes a strip at a time, so that the epilogue finds the sums in L1, and its other tensors
  // have been on their way while the sums were made. Where the inner loop can do all of the epilogue, it
  // does.
  void sum_and_finish(const GatheredProduct& whole, Range channels, const Pixels& pixels,
                      float* scratch) const {
    const Partition strips = Partition::even(std::ssize(whole.rows), kStripRows, kStripRows / 8);
    for (int64_t index = 0; index < strips.count(); ++index) {
      const Range fetched = Range{0, whole.next_floats}.share(index, strips.count());
      GatheredProduct strip = whole;
      strip.rows = slice(whole.rows, strips[index]);
      if (whole.accumulate)
        strip.c += strips[index].begin * whole.c_stride;  // Otherwise it reuses the first's.
      strip.next += fetched.begin;
      strip.next_floats = fetched.size;

      const Matrix sums = Matrix::of_floats(strip.c, strip.c_stride);
      for_each_run(pixels, strips[index], channels, sums, [&](const Rectangle& run) {
        if (run.rows == strips[index].size && leading_.suit(run.inputs, run.columns) &&
            leading_.finish(run.output))
          strip.delivery = leading_.delivery(run.inputs, run.output);
        if (!strip.delivery.to) prefetch<Intent::kWrite>(run.output, run.rows, run.columns);
        for (size_t side = 1; side < results_.size(); ++side)
          prefetch<Intent::kRead>(run.inputs[side], run.rows, run.columns);
      });
      sum(strip);
      if (strip.delivery.to) continue;
      for_each_run(pixels, strips[index], channels, sums, [&](Rectangle& run) {
        if (run.output.row_stride == 1 && run.rows > 1) run.transpose();
        run.run(epilogue_, scratch);
      });
    }
  }

  // Visits the epilogue's tensors for some rows, in as few rectangles as their strides allow.
  void for_each_run(const Pixels& pixels, Range rows, Range channels, const Matrix& sums,
                    const auto& visit) const {
    for (int64_t done = 0, count = 0; done < rows.size; done += count) {
      int64_t row = rows.begin + done;
      count = std::min(rows.size - done, pixels.run_length - row % pixels.run_length);
      Grid::Cell cell{ir::Extents::zeros(kPixelAxes), {0, count}, channels};
      for (size_t axis = kPixelAxes; axis-- > 0; row /= pixels.places[axis].size) {
        const Range places = pixels.places[axis];
        cell.batch[axis] =
            (places.begin + row % places.size) * axes_[axis].period() + pixels.residue.by_axis[axis];
      }
      Rectangle run{{sums.at(done, 0), std::span(results_).subspan(1), cell},
                    matrix_at(results_[0], cell),
                    count,
                    channels.size};
      run.output.row_stride = place_stride(results_[0], pixels.run_axis);
      for (size_t i = 1; i < results_.size(); ++i)
        run.inputs.matrices()[i].row_stride = place_stride(results_[i], pixels.run_axis);
      visit(run);
    }
  }

  template <class T>
  static std::span<T> slice(std::span<T> all, Range part) {
    return all.subspan(part.begin, part.size);
  }

  const ir::Conv& op_;
  Groups groups_;
  bool is_packed_;
  bool is_weight_ready_;  // If not, a first phase converts it to panels of float32.
  VectorProgram prologue_;
  VectorProgram epilogue_;
  RegisterEpilogue leading_;

  ir::TensorView x_;
  ir::TensorView w_;
  std::vector<ir::TensorView> results_;  // The output, then the sides.
  ByAxis<WindowAxis> axes_;
  bool is_in_place_ = false;

  Partition columns_;
  ir::Extents tile_counts_;  // Along the pixel axes, the groups and the columns.
  ByAxis<int64_t> slot_strides_{};
  int64_t patch_floats_ = 0;
  std::vector<Residue> residues_;
  std::vector<Block> blocks_;
  std::vector<Segment> segments_;
  int64_t sums_offset_ = 0;
  int64_t patch_offset_ = 0;
};

// Binding goes through every tap for every residue.
bool is_quick_to_bind(const ir::Conv& op) {
  constexpr int64_t kMostPairs = 1 << 22;
  int64_t pairs = 1;
  for (size_t axis = 0; axis < op.window.size() && pairs <= kMostPairs; ++axis)
    pairs *= op.window[axis] * (op.transposed ? op.strides[axis] : 1);
  return pairs <= kMostPairs;
}

bool is_tuned(const ir::Op& op, std::span<const ir::Type> inputs) {
  const auto* conv = op.as<ir::Conv>();
  if (!conv) return false;
  const ir::Type& w = inputs[1];
  const size_t rank = inputs[0].rank();
  const auto adds_no_channels = [&](const ir::Type& side) {
    return side.rank() <= rank &&
           (w.shape[1] != 1 || side.rank() + 1 < rank || side.shape[side.rank() + 1 - rank] == 1);
  };
  return ir::is_float32_or_half(w.element) && ir::fixed(w.shape) && w.count() != 0 &&
         rank <= kPixelAxes + 1 && conv->prologue.fits_float_lanes() && conv->epilogue.fits_float_lanes() &&
         is_quick_to_bind(*conv) &&
         std::ranges::all_of(inputs.subspan(ir::Conv::operand_count()), adds_no_channels);
}

}  // namespace

bool is_conv_in_panels(const ir::Op& op, std::span<const ir::Type> inputs) {
  if (!is_tuned(op, inputs)) return false;
  const Groups groups(*op.as<ir::Conv>(), ir::evaluate(inputs[1].shape, {}));
  return groups.count == 1 || groups.columns % kPanel == 0;
}

KernelPointer make_conv(const KernelContext& context) {
  const ir::Types inputs = context.plan.types_of(context.step.inputs);
  if (!is_tuned(context.step.op, inputs)) return nullptr;
  return std::make_unique<ConvKernel>(context, *context.step.op.as<ir::Conv>(), inputs[1]);
}

}  // namespace tilefuse::cpu
