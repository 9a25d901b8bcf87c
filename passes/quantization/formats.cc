#include "passes/quantization/formats.h"

namespace tilefuse::passes {

// The integers' scales are bfloat16, which has float32's range. Its precision is enough, since the codes
// are chosen after it is rounded. An E8M0 scale rounds up, so MXFP4's second target is the power below.
// HiFloat8 is at its most precise below 16.
std::span<const WeightFormat> weight_formats() {
  using enum ElementType;
  static const std::array<WeightFormat, 11> formats{{
      {"int8", kInt8, kBfloat16, 32, false, {127, 126, 125, 124}, {-122, -128, 7}},
      {"int6", kInt6, kBfloat16, 32, false, {-32, -31.5, -31, -30.5}, {-28, -33, 20}},
      {"int5", kInt5, kBfloat16, 32, false, {-16, -15.5, -15, -16.5}, {-13.5, -17.25, 20}},
      {"int4", kInt4, kBfloat16, 32, false, {-8, -7.5, -7, -8.5}, {-6.5, -9.25, 20}},
      {"int3", kInt3, kBfloat16, 32, false, {-4, -3.5, -4.5, -3}, {-3, -5.25, 16}},
      {"mxfp4", kFloat4E2m1, kFloat8E8m0, 32, false, {6, 12}, {6, 12, 2}},
      {"nvfp4", kFloat4E2m1, kFloat8E4m3fn, 16, false, {6, 4, 6.5}, {3.5, 7.25, 16}},
      {"mxfp8", kFloat8E4m3fn, kFloat8E8m0, 32, false, {448}},
      {"fp8", kFloat8E4m3fn, kFloat32, 128, true, {448}},
      {"hifloat8", kHifloat8, kFloat32, 128, true, {15}},
      {"bf16", kBfloat16, kFloat32, ir::Encoding::kWhole, true, {}},
  }};
  return formats;
}

const WeightFormat* weight_format_named(std::string_view name) {
  const auto found = std::ranges::find(weight_formats(), name, &WeightFormat::name);
  return found == weight_formats().end() ? nullptr : &*found;
}

}  // namespace tilefuse::passes
