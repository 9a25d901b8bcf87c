#include "backend/cuda/steps/packing.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "backend/cuda/constants.h"
#include "backend/cuda/kernels/elementwise.h"
#include "backend/cuda/kernels/products/unpack.h"
#include "backend/cuda/steps/views.h"

namespace tilefuse::cuda {
namespace {

using enum ElementType;

// Keeps the bytes of a line within an int.
constexpr int64_t kMostDepth = 1 << 26;
constexpr int64_t kWord = sizeof(Words);

static_assert(SplitIntoPlanes::kRotationBlock == ir::kRotationBlock);

std::optional<Codec> codec_of(ElementType codes, bool is_exact) {
  if (bits_of(codes) > 8 || codes == kFloat8E8m0) return std::nullopt;
  if (is_integer(codes)) return ir::value_bits_of(codes) > 4 || is_exact ? Codec::kInt8 : Codec::kInt4;
  if (is_exact) return std::nullopt;
  return codes == kFloat4E2m1 ? Codec::kFloat4 : codes == kFloat8E4m3fn ? Codec::kFloat8 : Codec::kTable;
}

// bfloat16 holds every value of the types of 8 bits.
ElementType stored_scale_type(ElementType given) {
  if (bits_of(given) <= 8) return kBfloat16;
  return ir::is_float32_or_half(given) ? given : kFloat32;
}

}  // namespace

Weights::Weights(Encoder& encoder, const ir::Encoding& encoding,
                 const ir::QuantizedTensor<int64_t>& positions, bool is_stack)
    : encoder_(encoder),
      encoding_(encoding),
      positions_(positions),
      codes_(encoder.tensors().inputs[positions.codes]),
      is_stack_(is_stack) {}

bool Weights::is_constant() const {
  return std::ranges::all_of(encoding_.inputs(positions_),
                             [&](int64_t position) { return encoder_.constant(position); });
}

ir::QuantizedTensor<ir::TensorView> Weights::parts(std::vector<Memory>& holders) const {
  Views views;
  for (const int64_t position : encoding_.inputs(positions_))
    views.push_back(encoder_.input(position, holders));
  return encoding_.parts<ir::TensorView>(views.front(), std::span(views).subspan(1));
}

Coded Weights::transposed(std::vector<Memory>& holders) const {
  ir::QuantizedTensor<ir::TensorView> all = parts(holders);
  for (ir::TensorView* view : {&all.codes, &all.scale, &all.zero_point}) {
    if (view->rank() >= 2) *view = last_two_swapped(*view);
  }
  ir::Encoding encoding = encoding_;
  if (encoding.has_scale) std::swap(encoding.block.back(), encoding.block[encoding.block.size() - 2]);
  return coded_of(encoding, all);
}

std::optional<Packed> Weights::coded_layout(Packed packed, ElementType activations) const {
  const std::span<const ir::TensorView> inputs = encoder_.tensors().inputs;
  const ElementType codes = codes_.type;
  const std::optional<Codec> codec = codec_of(codes, activations == kInt32);
  if (!codec) return std::nullopt;
  const int64_t block =
      encoding_.block_from_end(1) >= depth() ? ir::Encoding::kWhole : encoding_.block_from_end(1);
  packed.codec = *codec;
  packed.codes = codes;
  packed.groups = block % kRecordDepth == 0 ? 1 : 2;
  packed.has_zero_points = encoding_.has_zero_point;
  const bool has_whole_zero =
      !packed.has_zero_points || (is_integer(codes) && inputs[positions_.zero_point].type == codes);
  if (block % (kRecordDepth / 2) != 0 || (packed.groups == 2 && bits_of(*codec) != 4) || !has_whole_zero ||
      encoding_.rounded != kFloat32)
    return std::nullopt;
  packed.bias = ir::is_signed_integer(codes) ? 1 << (ir::value_bits_of(codes) - 1) : 0;
  packed.scales =
      format_of(activations == kInt32 ? kFloat32 : stored_scale_type(inputs[positions_.scale].type));
  packed.record_bytes =
      packed.zero_point_offset() + (packed.has_zero_points ? packed.groups * kRecordColumns : 0);
  return packed;
}

std::optional<Packed> Weights::layout_for(ElementType activations) const {
  const bool has_batch = codes_.count() != matrices() * depth() * columns();
  if (has_batch || codes_.count() == 0 || depth() > kMostDepth) return std::nullopt;
  const Packed dense{.record_bytes = kRecordDepth * bits_of(activations) / 8,
                     .records = static_cast<int>(ceil_div(depth(), kRecordDepth)),
                     .codec = activations == kFloat32 ? Codec::kFloat : Codec::kHalf,
                     .is_bfloat = activations == kFloat32 || activations == kBfloat16,
                     .codes = activations};
  std::optional<Packed> packed = encoding_.has_scale ? coded_layout(dense, activations) : std::nullopt;
  // No library takes a stack, so one that has no codec is packed as its values.
  if (!packed && ir::is_float32_or_half(activations) && (!encoding_.has_scale || is_stack_)) packed = dense;
  if (packed) packed->line_bytes = int64_t{packed->records} * packed->record_bytes;
  return packed;
}

std::byte* Weights::derive(const std::string& form, int64_t bytes, const auto& fill) const {
  std::vector<Memory>& held = encoder_.commands().memory;
  if (!is_constant()) {
    std::byte* const memory = encoder_.scratch(bytes);
    encoder_.launch(fill(memory, transposed(held)));
    return memory;
  }

  Constant constant{fmt::format("{} {} {}", form, encoding_.block, encoding_.rounded), {}, bytes};
  for (const int64_t position : encoding_.inputs(positions_)) {
    const ir::TensorView& view = encoder_.tensors().inputs[position];
    constant.key += fmt::format(" {} {} {} {} {} {}", view.type, fmt::ptr(view.data), view.bit, view.shape,
                                view.strides, position == positions_.zero_point);
    constant.weights.push_back(*encoder_.constant(position));
  }
  const Context& context = encoder_.context();
  held.push_back(share_constant(context.gpu, constant, [&](std::byte* memory) {
    std::vector<Memory> sources;
    auto kernel = fill(memory, transposed(sources));
    if (kernel.count > 0) context.compute.launch(entry_of<decltype(kernel)>(), grid_of(kernel), &kernel);
    context.compute.finish();
  }));
  return held.back().get();
}

std::optional<Packed> Weights::pack(ElementType activations) const {
  const std::optional<Packed> layout = layout_for(activations);
  if (!layout) return std::nullopt;
  const int64_t units = matrices() * ceil_div(columns(), kRecordColumns);
  const int64_t end = units * (is_dense(layout->codec) ? kRecordColumns : 1) * layout->line_bytes;
  const auto placed_at = [&](std::byte* memory) {
    Packed packed = *layout;
    packed.data = memory;
    if (!is_dense(packed.codec) && encoding_.has_outer_scale) packed.outer_scale = &at<float>(memory + end);
    return packed;
  };
  const auto fill = [&](std::byte* memory, const Coded& source) {
    return PackWeights{units * layout->records * kWarp, columns(), depth(), source, placed_at(memory)};
  };
  const std::string form = fmt::format("codec {} {}", std::to_underlying(layout->codec), layout->is_bfloat);
  return placed_at(derive(form, end + Packed::kSlackBytes, fill));
}

ir::TensorView Weights::transposed_values(ElementType type, int64_t alignment) const {
  const int64_t pitch = round_up(depth(), alignment);
  const auto placed_at = [&](std::byte* memory) {
    return ir::TensorView{type, {columns(), depth()}, {pitch, 1}, memory};
  };
  const auto fill = [&](std::byte* memory, const Coded& source) {
    const ir::TensorView values = placed_at(memory);
    return Decode<Coded>{values.count(), depth(), source, row_axes_of(values), access_of(values)};
  };
  const std::string form = fmt::format("values {} {}", type, pitch);
  return placed_at(derive(form, ir::byte_count(type, {columns(), pitch}), fill));
}

Packed unpack(Encoder& encoder, const Packed& weights, int64_t columns) {
  constexpr int kRecordBytes = kRecordDepth * bits_of(Codec::kHalf) / 8;
  const int64_t lines = ceil_div(columns, kRecordColumns);
  Packed dense{.line_bytes = int64_t{weights.records} * kRecordBytes,
               .record_bytes = kRecordBytes,
               .records = weights.records,
               .codec = Codec::kHalf,
               .is_bfloat = weights.is_bfloat};
  dense.data = encoder.scratch(lines * kRecordColumns * dense.line_bytes);
  const Unpacking kernel{weights, dense};
  const auto entry_for = weights.is_bfloat ? unpack_entry<Bfloat16> : unpack_entry<Float16>;
  encoder.launch(entry_for(weights), kernel, {lines * kernel.blocks_per_line(), kMostThreads, kTableBytes});
  return dense;
}

bool has_aligned_rows(const Coded& operand) {
  const Access& codes = operand.codes;
  return !operand.scales.data && operand.axes.rank == 1 && codes.step == 1 &&
         (reinterpret_cast<uintptr_t>(codes.data) | codes.strides[0] * codes.format.bits / 8) % kWord == 0;
}

LeftOperand::LeftOperand(const ir::Encoding& encoding, const ir::QuantizedTensor<ir::TensorView>& parts,
                         bool rotates, ElementType type, const Packed& weights)
    : source_(coded_of(encoding, parts)),
      rows_(row_count(parts.codes)),
      depth_(parts.codes.shape.back()),
      rotates_(rotates) {
  // A power of two times a code of at most 8 bits is a bfloat16, as in the MX formats.
  const bool is_short = encoding.has_scale && !rotates && parts.scale.type == kFloat8E8m0 &&
                        bits_of(parts.codes.type) <= 8 && !encoding.has_zero_point &&
                        !encoding.has_outer_scale && encoding.rounded == kFloat32;
  layout_ = {.line_bytes = round_up(depth_, kRecordDepth) * 2,
             .count = type == kFloat32 && (!is_short || weights.codec == Codec::kFloat) ? kFloatPlanes : 1,
             .is_bfloat = weights.is_bfloat};
}

Planes LeftOperand::split(Encoder& encoder, int64_t rows, const int* source_rows) const {
  Planes target = layout_;
  target.data = encoder.scratch(rows * target.count * target.line_bytes);
  encoder.launch(
      SplitIntoPlanes{rows * target.line_bytes / kWord, depth_, rotates_, source_, target, source_rows});
  return target;
}

Planes LeftOperand::planes(Encoder& encoder) const {
  if (layout_.count > 1 || !has_aligned_rows(source_) || depth_ % kRecordDepth != 0)
    return split(encoder, rows_);
  return {source_.codes.data, source_.codes.strides[0] * 2, 1, layout_.is_bfloat};
}

void rotate(Encoder& encoder, const ir::Encoding& encoding, const ir::QuantizedTensor<ir::TensorView>& parts,
            const ir::TensorView& output) {
  const Planes planes = LeftOperand(encoding, parts, true, kFloat32, {.is_bfloat = true}).planes(encoder);
  Views views{output};
  merge_rows(views);
  encoder.launch(Decode<Planes>{output.count(), output.shape.back(), planes, row_axes_of(views[0]),
                                access_of(views[0])});
}

}  // namespace tilefuse::cuda
