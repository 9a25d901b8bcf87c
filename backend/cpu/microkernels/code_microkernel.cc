// The microkernel that convolves 8-bit codes. It multiplies unsigned activations u by signed weights w, and
// takes their zero points off afterwards:
//
//   sum (u - zu)(w - zw)  =  sum u w  -  zu sum w  -  zw (sum u - depth zu)
//
// Integers need no blocks for accuracy, so one block is all of K.
#include <cstring>

#include "backend/cpu/microkernels/microkernel.h"

namespace tilefuse::cpu {
namespace {

constexpr int64_t kMostColumns = GatheredProduct::kMostPanels * kPanel;

class CodeMicrokernel final : public Microkernel {
 public:
  explicit CodeMicrokernel(const MicrokernelContext& context)
      : loops_(context.simd.codes),
        product_(context.product),
        b_(context.b),
        is_b_ready_(b_.layout() == kSignedQuadLayout) {}

  MicrokernelTraits bind(const ProductShape& shape) override {
    shape_ = shape;
    quad_rows_ = shape.depth / product_.tap_depth * ceil_div(product_.tap_depth, 4);
    return {.row_unit = loops_.strip_rows / 2,
            .cached_depth = kEndless,
            .strip_rows = loops_.strip_rows,
            .takes_post_ops = false,
            .label = ", int8"};
  }

  Work plan(const MatMulTiles& tiles, ScratchLayout& scratch) override {
    packed_ = scratch.take<Packed>();
    pairs_offset_ = scratch.take(loops_.code_bytes == 2 ? tiles.depth * tiles.columns : 0);
    zeros_offset_ = scratch.take(b_.scales_scratch_floats(1, tiles.columns));
    const int64_t panels = is_b_ready_ ? 0 : shape_.batch.product() * group_panels();
    return {.tiles = {panels}, .workspace_floats = panels * panel_words()};
  }

  // Packs a weight that the plan does not hold in signed quads.
  void prepare(const Tile& tile) const override {
    const int64_t column = tile.index % group_panels() * kPanel;
    const Matrix codes = b_.at({}).codes().at(0, tile.index / group_panels() * shape_.columns + column);
    pack_signed_panel(codes, shape_.depth, product_.tap_depth, std::min(kPanel, shape_.columns - column),
                      reinterpret_cast<std::byte*>(tile.workspace + tile.index * panel_words()));
  }

  void pack(const ProductBlock& block, const Tile& tile) const override {
    const Range columns = block.cell.columns;
    const OperandMatrix b = b_.at({});
    const float* first = panel_at(b, columns.begin, tile);
    Packed& packed = packed_.make(tile);
    GatheredProduct& words =
        packed.product.words = {.a = block.windows.patch,
                                .rows = block.windows.offsets,
                                .segments = block.windows.segments,
                                .panels = ceil_div(columns.size, kPanel),
                                .b = first + kPanel,
                                .b_stride = panel_words(),
                                .c_stride = block.sums_stride,
                                .next = panel_at(b, block.next_column, tile),
                                .next_floats = block.next_column == columns.begin ? 0 : panel_words()};
    packed.product.row_step = block.windows.row_step;
    packed.product.gives_int32 = product_.gives_int32;
    correct(b, first, block, packed, tile);
    if (loops_.code_bytes == 1) return;
    float* pairs = tile.scratch + pairs_offset_;
    const int64_t stride = 2 * quad_rows_ * kPanel;
    for (int64_t panel = 0; panel < words.panels; ++panel)
      loops_.widen_quads(words.b + panel * words.b_stride, quad_rows_, pairs + panel * stride);
    words.b = pairs;
    words.b_stride = stride;
  }

  void multiply(const Strip& strip, const Tile& tile) const override {
    CodeProduct part = packed_.in(tile).product;
    part.words.rows = part.words.rows.subspan(strip.rows.begin, strip.rows.size);
    part.words.c = strip.sums;
    const Range fetched = strip.share_of(part.words.next_floats);
    part.words.next += fetched.begin;
    part.words.next_floats = fetched.size;
    loops_.multiply(part);
  }

 private:
  struct Packed {
    CodeProduct product;
    std::array<int32_t, kMostColumns> starts;
    std::array<int32_t, kMostColumns> zeros;
  };

  int64_t group_panels() const { return ceil_div(shape_.columns, kPanel); }
  int64_t panel_words() const { return (1 + quad_rows_) * kPanel; }

  const float* panel_at(const OperandMatrix& b, int64_t column, const Tile& tile) const {
    if (is_b_ready_) return b.codes().at(0, column).floats();
    return tile.workspace +
           (column / shape_.columns * group_panels() + column % shape_.columns / kPanel) * panel_words();
  }

  // In unsigned numbers, which wrap.
  void correct(const OperandMatrix& b, const float* panels, const ProductBlock& block, Packed& packed,
               const Tile& tile) const {
    const Range columns = block.cell.columns;
    const int32_t shift = b_.codes() == ElementType::kUint8 ? 128 : 0;
    packed.zeros.fill(b_.shared_zero() - shift);
    if (b_.has_zeros()) {
      const ParameterRows zeros = b.scales({0, 1}, columns, tile.scratch + zeros_offset_).zeros;
      for (int64_t i = 0; i < columns.size; ++i)
        packed.zeros[i] =
            static_cast<int32_t>(zeros.data[i / kPanel * zeros.panel_stride + i % kPanel]) - shift;
    }
    const uint32_t zero = block.windows.zero - loops_.code_shift;
    const auto depth = static_cast<uint32_t>(4 * quad_rows_);
    for (int64_t column = 0; column < columns.size; column += kPanel, panels += panel_words()) {
      std::array<uint32_t, kPanel> sums;
      std::memcpy(sums.data(), panels, sizeof sums);
      for (int64_t i = 0; i < kPanel; ++i)
        packed.starts[column + i] = static_cast<int32_t>(zero * (depth * packed.zeros[column + i] - sums[i]));
    }
    const bool has_zeros = std::ranges::any_of(std::span(packed.zeros).first(columns.size), std::identity());
    packed.product.starts = packed.starts.data();
    packed.product.zeros = has_zeros ? packed.zeros.data() : nullptr;
  }

  const CodeLoops& loops_;
  ProductKind product_;
  const Operand& b_;
  bool is_b_ready_;
  ProductShape shape_{};
  int64_t quad_rows_ = 0;
  ScratchObject<Packed> packed_;
  int64_t pairs_offset_ = 0;
  int64_t zeros_offset_ = 0;
};

}  // namespace

const MicrokernelKind kCodeMicrokernel{
    .takes =
        [](const MicrokernelContext& context) {
          return context.product.rows == ProductKind::Rows::kWindows && context.product.has_integer_codes;
        },
    .make = make_as<CodeMicrokernel>,
};

}  // namespace tilefuse::cpu
