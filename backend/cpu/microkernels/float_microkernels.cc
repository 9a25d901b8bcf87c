// The microkernels that multiply in float32. They read b where it lies if it is stored as panels of float32,
// and otherwise decode each block of it into scratch memory.
#include "backend/cpu/microkernels/microkernel.h"
#include "backend/cpu/prefetch.h"

namespace tilefuse::cpu {
namespace {

using Rows = ProductKind::Rows;

class FloatMicrokernel : public Microkernel {
 protected:
  struct Panels {
    float* data;
    int64_t stride;
  };

  explicit FloatMicrokernel(const MicrokernelContext& context)
      : simd_(context.simd), b_(context.b), is_b_ready_(b_.is_packed() && b_.is_plain_float()) {}

  MicrokernelTraits traits() const {
    return {.row_unit = simd_.floats.tile_rows,
            .split_unit = kStep,
            .depth_unit = kSumLength,
            .cached_depth = depth_in_l1(simd_.floats.tile_rows, kFloatBytes),
            .element_bytes = kFloatBytes,
            .converts_b = !is_b_ready_};
  }

  int64_t panel_floats(const MatMulTiles& tiles) const {
    return is_b_ready_ ? 0 : round_up(tiles.depth, kStep) * tiles.columns;
  }

  // Where the inner loop finds a block of b. Unless b is ready, it must be decoded to there.
  Panels panels_of(const OperandMatrix& b, const ProductBlock& block, const Tile& tile) const {
    if (!is_b_ready_) return {tile.scratch + b_offset_, round_up(block.depth.size, kStep) * kPanel};
    return {b.codes().at(block.depth.begin, block.cell.columns.begin).floats(), b.codes().panel_stride};
  }

  const InstructionSet& simd_;
  const Operand& b_;
  bool is_b_ready_;
  int64_t b_offset_ = 0;
  int64_t decode_offset_ = 0;
};

// A few rows decode the weights in registers instead. Rows that are rotated, rounded or placed go to the
// workspace in a first phase.
class DenseMicrokernel final : public FloatMicrokernel {
 public:
  explicit DenseMicrokernel(const MicrokernelContext& context)
      : FloatMicrokernel(context),
        a_(*context.a),
        rotates_a_(context.product.is_rotated),
        rounds_a_(context.product.rounds_to_bfloat16) {}

  MicrokernelTraits bind(const ProductShape& shape) override {
    shape_ = shape;
    stages_a_ = rotates_a_ || rounds_a_ || shape.places > 0;
    is_a_ready_ = stages_a_ || (a_.is_plain_float() && a_.at({}).codes().first.has_float_rows());
    const int64_t run = QuadFormat::of(b_.codes()).run();
    const bool suits_registers = b_.layout() == dense_layout(b_.codes()) && shape.rows <= kFewRows &&
                                 shape.depth > 0 && shape.depth % run == 0 && b_.block_rows % run == 0 &&
                                 b_.encoding().rounded == ElementType::kFloat32;
    in_registers_ =
        suits_registers ? simd_.decoding.find_packed_multiply(b_.codes(), b_.has_zeros()) : nullptr;

    MicrokernelTraits own = traits();
    own.split_unit = run;
    own.converts_a = !is_a_ready_;
    own.streams_b = in_registers_ != nullptr;
    own.converts_b &= !own.streams_b;
    own.takes_post_ops = !own.streams_b;
    own.places_rows = stages_a_;
    return own;
  }

  Work plan(const MatMulTiles& tiles, ScratchLayout& scratch) override {
    packed_ = scratch.take<Packed>();
    a_offset_ = scratch.take(is_a_ready_ ? 0 : tiles.rows * padded(tiles.depth));
    b_offset_ = scratch.take(in_registers_ ? b_.scales_scratch_floats(tiles.depth, tiles.columns)
                                           : panel_floats(tiles));
    decode_offset_ = scratch.take(std::max(a_.decode_scratch_floats(stages_a_ ? shape_.depth : tiles.depth),
                                           b_.decode_scratch_floats(kPanel)));
    if (!stages_a_ || shape_.depth == 0) return {};
    const int64_t bytes = ir::byte_count(ElementType::kFloat32, {shape_.row_count(), staged_stride()});
    return {.workspace_floats = bytes / kFloatBytes};
  }

  void place_row(const OperandMatrix& a, int64_t row, int64_t place, const Tile& tile) const override {
    float* to = staged_row(place, tile);
    const float* values = a.row(row, shape_.depth, to, tile.scratch + decode_offset_);
    if (rotates_a_) {
      simd_.integers.rotate_row(values, shape_.depth, to);
    } else if (values != to) {
      std::copy_n(values, shape_.depth, to);
    }
    if (rounds_a_) {
      simd_.find_loop(ir::Function::kCast, ElementType::kBfloat16)(Lanes::of(to, 0), {}, {}, 1,
                                                                   padded(shape_.depth), to, 0);
    }
  }

  void pack(const ProductBlock& block, const Tile& tile) const override {
    const auto& [batch, rows, columns] = block.cell;
    const Range k = block.depth;
    const Matrix a = pack_rows(batch, rows, k, tile);
    Packed& packed = packed_.make(tile);
    Product& product = packed.product = {.panels = ceil_div(columns.size, kPanel),
                                         .depth = k.size,
                                         .a = a.floats(),
                                         .a_stride = a.row_stride,
                                         .c_stride = block.sums_stride,
                                         .accumulate = !block.is_first,
                                         .fetches_a = is_a_ready_ && columns.begin == 0};

    const OperandMatrix b = b_.at(batch);
    if (in_registers_ && k.size > 0) {
      float* scratch = tile.scratch + b_offset_;
      const std::optional<Scales> drops =
          rows.size == 1 ? b.exponent_drops(k, columns, scratch) : std::nullopt;
      packed.in_registers = drops ? simd_.decoding.multiply_mxfp4_row : in_registers_;
      packed.codes = b.packed(k.begin, columns.begin);
      packed.scales = drops ? *drops : b.scales(k, columns, scratch);
      return;
    }
    const Panels panels = panels_of(b, block, tile);
    if (!is_b_ready_) b.decode_panels(k, columns, panels.data, panels.stride, tile.scratch + decode_offset_);
    product.b = panels.data;
    product.b_stride = panels.stride;
    // One row reads its weights as fast as they can come, and fetching more would only get in their way.
    if (b_.is_packed() && (rows.size > 1 || !is_b_ready_)) {
      product.next = b.packed(block.next_depth.begin, block.next_column);
      product.next_bytes = b.packed_bytes(block.next_depth.size);
    }
  }

  void multiply(const Strip& strip, const Tile& tile) const override {
    const Packed& packed = packed_.in(tile);
    const Product part = strip.part_of(packed.product);
    if (packed.in_registers) return packed.in_registers(part, packed.codes, packed.scales);
    simd_.floats.multiply(part);
  }

 private:
  struct Packed {
    Product product;
    PackedMultiply in_registers = nullptr;
    PackedCodes codes;
    Scales scales;
  };

  // An odd number of cache lines, so that the rows of a tile do not compete for one set.
  int64_t staged_stride() const { return padded(shape_.depth) | kPanel; }
  float* staged_row(int64_t place, const Tile& tile) const {
    return tile.workspace + place * staged_stride();
  }

  Matrix pack_rows(const ir::Extents& batch, Range rows, Range k, const Tile& tile) const {
    if (stages_a_)
      return Matrix::of_floats(staged_row(shape_.row_number(batch, rows.begin), tile) + k.begin,
                               staged_stride());
    const OperandMatrix a = a_.at(batch);
    if (is_a_ready_) return a.codes().first.at(rows.begin, k.begin);
    float* to = tile.scratch + a_offset_;
    if (k.size > 0) a.decode(rows, k, to, padded(k.size), tile.scratch + decode_offset_);
    return Matrix::of_floats(to, padded(k.size));
  }

  const Operand& a_;
  bool rotates_a_;
  bool rounds_a_;
  bool stages_a_ = false;
  ProductShape shape_{};
  bool is_a_ready_ = false;
  PackedMultiply in_registers_ = nullptr;
  ScratchObject<Packed> packed_;
  int64_t a_offset_ = 0;
};

class WindowMicrokernel final : public FloatMicrokernel {
 public:
  explicit WindowMicrokernel(const MicrokernelContext& context) : FloatMicrokernel(context) {}

  MicrokernelTraits bind(const ProductShape& /*shape*/) override {
    MicrokernelTraits own = traits();
    own.cached_depth = 2 * kSumLength;  // The same on every CPU, since it decides the bits.
    own.row_unit = 24;                  // Whole bands, for any number of panels.
    return own;
  }

  Work plan(const MatMulTiles& tiles, ScratchLayout& scratch) override {
    packed_ = scratch.take<Packed>();
    b_offset_ = scratch.take(panel_floats(tiles));
    decode_offset_ = scratch.take(b_.decode_scratch_floats(kPanel));
    return {};
  }

  void pack(const ProductBlock& block, const Tile& tile) const override {
    const OperandMatrix b = b_.at({});
    const Panels panels = panels_of(b, block, tile);
    Packed& packed = packed_.make(tile);
    packed.product = {.a = block.windows.patch,
                      .rows = block.windows.offsets,
                      .segments = block.windows.segments,
                      .panels = ceil_div(block.cell.columns.size, kPanel),
                      .b = panels.data,
                      .b_stride = panels.stride,
                      .c_stride = block.sums_stride,
                      .accumulate = !block.is_first,
                      .next = panels.data};
    if (is_b_ready_) {
      packed.product.next = b.codes().at(block.next_depth.begin, block.next_column).floats();
      packed.product.next_floats = block.next_depth.size * kPanel;
      return;
    }
    decode_segments(b, block, panels, tile.scratch + decode_offset_);
    if (b_.is_packed()) {
      packed.next = b.packed(block.next_depth.begin, block.next_column);
      packed.next_bytes = b.packed_bytes(block.next_depth.size);
    }
  }

  void multiply(const Strip& strip, const Tile& tile) const override {
    const auto& [whole, next, next_bytes] = packed_.in(tile);
    GatheredProduct part = whole;
    part.rows = whole.rows.subspan(strip.rows.begin, strip.rows.size);
    part.c = strip.sums;
    part.post_ops = strip.post_ops;
    part.upcoming = strip.upcoming;
    const Range floats = strip.share_of(whole.next_floats);
    part.next += floats.begin;
    part.next_floats = floats.size;
    const Range bytes = strip.share_of(next_bytes);
    prefetch<Intent::kRead>(Matrix::of_bytes(next.data + bytes.begin, next.panel_bytes), whole.panels,
                            bytes.size);
    simd_.floats.multiply_gathered(part);
  }

 private:
  struct Packed {
    GatheredProduct product;
    // The inner loop can prefetch only weights that lie as its own do, which codes do not.
    PackedCodes next;
    int64_t next_bytes = 0;
  };

  // A zone may have only some of the taps, so its rows of b have gaps.
  static void decode_segments(const OperandMatrix& b, const ProductBlock& block, const Panels& panels,
                              float* scratch) {
    const std::span<const Segment> segments = block.windows.segments;
    for (size_t next = 0; next < segments.size();) {
      const int64_t offset = segments[next].b_offset;
      Range rows{block.depth.begin + offset / kPanel, 0};
      for (; next < segments.size() && segments[next].b_offset == offset + rows.size * kPanel; ++next)
        rows.size += segments[next].depth;
      b.decode_panels(rows, block.cell.columns, panels.data + offset, panels.stride, scratch);
    }
  }

  ScratchObject<Packed> packed_;
};

template <class T, Rows kRows>
constexpr MicrokernelKind kKindFor{
    .takes = [](const MicrokernelContext& context) { return context.product.rows == kRows; },
    .make = make_as<T>,
};

}  // namespace

const MicrokernelKind kDenseMicrokernel = kKindFor<DenseMicrokernel, Rows::kDense>;
const MicrokernelKind kWindowMicrokernel = kKindFor<WindowMicrokernel, Rows::kWindows>;

}  // namespace tilefuse::cpu
