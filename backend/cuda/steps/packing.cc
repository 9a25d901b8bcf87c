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

std::optional<Codec> codec_of(ElementType codes, bool has_scale, bool is_exact) {
  if (!has_scale)
    return ir::is_float32_or_half(codes) ? std::optional(codes == kFloat32 ? Codec::kFloat : Codec::kHalf)
                                         : std::nullopt;
  if (bits_of(codes) > 8 || codes == kFloat8E8m0) return std::nullopt;
  if (is_integer(codes)) return bits_of(codes) == 8 || is_exact ? Codec::kInt8 : Codec::kInt4;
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
                 const ir::QuantizedTensor<int64_t>& positions)
    : encoder_(encoder),
      encoding_(encoding),
      positions_(positions),
      codes_(encoder.tensors().inputs[positions.codes]) {}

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

std::optional<Packed> Weights::layout_for(ElementType activations) const {
  const std::span<const ir::TensorView> inputs = encoder_.tensors().inputs;
  const ElementType codes = codes_.type;
  const std::optional<Codec> codec = codec_of(codes, encoding_.has_scale, activations == kInt32);
  if (!codec || !is_one_matrix() || codes_.count() == 0 || depth() > kMostDepth) return std::nullopt;
  Packed packed{.records = static_cast<int>(ceil_div(depth(), kRecordDepth)),
                .codec = *codec,
                .is_bfloat = activations == kFloat32 || activations == kBfloat16,
                .codes = codes};
  if (is_dense(*codec)) {
    if (activations != codes) return std::nullopt;
    packed.record_bytes = kRecordDepth * bits_of(codes) / 8;
  } else {
    const int64_t block =
        encoding_.block_from_end(1) >= depth() ? ir::Encoding::kWhole : encoding_.block_from_end(1);
    packed.groups = block % kRecordDepth == 0 ? 1 : 2;
    packed.has_zero_points = encoding_.has_zero_point;
    const bool has_whole_zero =
        !packed.has_zero_points || (is_integer(codes) && inputs[positions_.zero_point].type == codes);
    if (block % (kRecordDepth / 2) != 0 || (packed.groups == 2 && bits_of(*codec) != 4) || !has_whole_zero ||
        encoding_.rounded != kFloat32)
      return std::nullopt;
    packed.bias = ir::is_signed_integer(codes) ? 1 << (bits_of(codes) - 1) : 0;
    packed.scales =
        format_of(activations == kInt32 ? kFloat32 : stored_scale_type(inputs[positions_.scale].type));
    packed.record_bytes =
        packed.zero_point_offset() + (packed.has_zero_points ? packed.groups * kRecordColumns : 0);
  }
  packed.line_bytes = int64_t{packed.records} * packed.record_bytes;
  return packed;
}

std::optional<Packed> Weights::pack(ElementType activations) const {
  std::optional<Packed> packed = layout_for(activations);
  if (!packed) return std::nullopt;
  const int64_t units = ceil_div(columns(), kRecordColumns);
  const int64_t end = units * (is_dense(packed->codec) ? kRecordColumns : 1) * packed->line_bytes;
  const int64_t bytes = end + Packed::kSlackBytes;
  const auto place_at = [&](std::byte* memory) {
    packed->data = memory;
    if (encoding_.has_scale && encoding_.has_outer_scale) packed->outer_scale = &at<float>(memory + end);
  };
  const auto kernel = [&](std::vector<Memory>& holders) {
    return PackWeights{units * packed->records * kWarp, columns(), depth(), transposed(holders), *packed};
  };
  std::vector<Memory>& held = encoder_.commands().memory;
  if (!is_constant()) {
    place_at(encoder_.scratch(bytes));
    encoder_.launch(kernel(held));
    return packed;
  }

  Constant constant{
      fmt::format("{} {} {}", std::to_underlying(packed->codec), packed->is_bfloat, encoding_.block),
      {},
      bytes};
  for (const int64_t position : encoding_.inputs(positions_)) {
    const ir::TensorView& view = encoder_.tensors().inputs[position];
    constant.key += fmt::format(" {} {} {} {} {} {}", view.type, fmt::ptr(view.data), view.bit, view.shape,
                                view.strides, position == positions_.zero_point);
    constant.weights.push_back(*encoder_.constant(position));
  }
  const Context& context = encoder_.context();
  held.push_back(share_constant(context.gpu, constant, [&](std::byte* memory) {
    place_at(memory);
    std::vector<Memory> sources;
    const PackWeights packing = kernel(sources);
    context.compute.launch(entry_of<PackWeights>(), grid_of(packing), &packing);
    context.compute.finish();
  }));
  place_at(held.back().get());
  return packed;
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

Planes split_into_planes(Encoder& encoder, const ir::Encoding& encoding,
                         const ir::QuantizedTensor<ir::TensorView>& parts, bool rotates,
                         ElementType activations, const Packed& weights) {
  const Coded source = coded_of(encoding, parts);
  const int64_t rows = row_count(parts.codes);
  const int64_t depth = parts.codes.shape.back();
  // A power of two times a code of at most 8 bits is a bfloat16, as in the MX formats.
  const bool is_short = encoding.has_scale && !rotates && parts.scale.type == kFloat8E8m0 &&
                        bits_of(parts.codes.type) <= 8 && !encoding.has_zero_point &&
                        !encoding.has_outer_scale && encoding.rounded == kFloat32;
  Planes planes{
      .data = parts.codes.data,
      .line_bytes = source.codes.strides[0] * 2,
      .count = activations == kFloat32 && (!is_short || weights.codec == Codec::kFloat) ? kFloatPlanes : 1,
      .is_bfloat = weights.is_bfloat};
  if (planes.count == 1 && has_aligned_rows(source) && depth % kRecordDepth == 0) return planes;

  planes.line_bytes = round_up(depth, kRecordDepth) * 2;
  planes.data = encoder.scratch(rows * planes.count * planes.line_bytes);
  encoder.launch(SplitIntoPlanes{rows * planes.line_bytes / kWord, depth, rotates, source, planes});
  return planes;
}

void rotate(Encoder& encoder, const ir::Encoding& encoding, const ir::QuantizedTensor<ir::TensorView>& parts,
            const ir::TensorView& output) {
  const Planes planes = split_into_planes(encoder, encoding, parts, true, kFloat32, {.is_bfloat = true});
  Views views{output};
  merge_rows(views);
  encoder.launch(Decode<Planes>{output.count(), output.shape.back(), planes, row_axes_of(views[0]),
                                access_of(views[0])});
}

}  // namespace tilefuse::cuda
