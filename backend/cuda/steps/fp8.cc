#include "backend/cuda/steps/fp8.h"

#include <algorithm>

#include "backend/cuda/steps/packing.h"
#include "backend/cuda/steps/steps.h"
#include "backend/cuda/steps/views.h"

namespace tilefuse::cuda {
namespace {

constexpr int64_t kBlock = Gemm::kScaleBlock;
// The library reads scales in words of this many.
constexpr int64_t kWordScales = 4;

bool is_fp8(const ir::Encoding& encoding, const ir::TensorView& codes) {
  return codes.type == ElementType::kFloat8E4m3fn && encoding.has_scale && !encoding.has_zero_point &&
         !encoding.has_outer_scale && encoding.rounded == ElementType::kFloat32 &&
         ir::is_float32_or_half(encoding.decoded) && codes.count() > 0;
}

// Whether a block has this extent along an axis, however the encoding spells that.
bool has_block(const ir::Encoding& encoding, const ir::TensorView& codes, size_t back, int64_t extent) {
  const int64_t size = codes.shape[codes.rank() - 1 - back];
  const int64_t block = encoding.block_from_end(back);
  return size % extent == 0 && (block == ir::Encoding::kWhole ? size : block) == extent;
}

bool suits_library(const ir::MatMul& op, const ir::TensorView& a, const ir::TensorView& b) {
  if (op.indexed || op.rotated || !is_fp8(op.a, a) || !is_fp8(op.b, b) || b.rank() != 2) return false;
  for (size_t back = 1; back < a.rank(); ++back) {
    if (!has_block(op.a, a, back, 1)) return false;
  }
  return has_block(op.a, a, 0, kBlock) && has_block(op.b, b, 0, kBlock) && has_block(op.b, b, 1, kBlock) &&
         row_count(a) % kWordScales == 0;
}

Gemm::Matrix activations_of(Encoder& encoder, const ir::QuantizedTensor<ir::TensorView>& parts) {
  ir::TensorView codes = parts.codes;
  if (!codes.is_dense() || reinterpret_cast<uintptr_t>(codes.data) % sizeof(Words) != 0) {
    codes = encoder.scratch(codes.type, codes.shape);
    copy(encoder, parts.codes, codes);
  }
  ir::TensorView scales = encoder.scratch(ElementType::kFloat32, parts.scale.shape);
  for (int64_t& stride : scales.strides) stride /= scales.shape.back();
  scales.strides.back() = row_count(codes);
  dequantize(encoder, {}, {parts.scale}, scales);
  return {codes.data, codes.shape.back(), true, 0, scales.data};
}

Gemm::Matrix weights_of(Encoder& encoder, const ir::QuantizedTensor<int64_t>& positions) {
  const ir::Encoding plain;
  const Weights codes(encoder, plain, {positions.codes});
  const Weights scales(encoder, plain, {positions.scale});
  return {codes.transposed_values(ElementType::kFloat8E4m3fn).data, codes.depth(), false, 0,
          scales.transposed_values(ElementType::kFloat32, kWordScales).data};
}

}  // namespace

std::optional<Gemm> fp8_gemm_of(Encoder& encoder, const ir::MatMul& op, std::span<const int64_t> positions) {
  constexpr int kHopper = 90;
  const ir::TensorView& a = encoder.tensors().inputs[0];
  const ir::TensorView& b = encoder.tensors().inputs[1];
  if (encoder.context().gpu.capability != kHopper || !suits_library(op, a, b)) return std::nullopt;
  return Gemm{.type = op.a.decoded,
              .batch = 1,
              .rows = row_count(a),
              .columns = b.shape[1],
              .depth = b.shape[0],
              .a = activations_of(encoder, Weights(encoder, op.a, op.left(positions)).parts()),
              .b = weights_of(encoder, op.right(positions))};
}

}  // namespace tilefuse::cuda
