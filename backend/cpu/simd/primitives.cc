#include "backend/cpu/simd/primitives.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <map>
#include <utility>
#include <vector>

#include "backend/cpu/simd/targets.h"
#include "ir/minifloat.h"
#include "ir/scalar.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/simd/primitives.cc"
#include <hwy/foreach_target.h>  // Includes this file once more for each target.

#include <hwy/highway.h>

#include "backend/cpu/simd/convert-inl.h"
#include "backend/cpu/simd/entries-inl.h"
#include "backend/cpu/simd/loops-inl.h"
#include "backend/cpu/simd/multiply-inl.h"
#include "backend/cpu/simd/rows-inl.h"

namespace tilefuse::cpu::HWY_NAMESPACE {

constexpr std::string_view kName = HWY_TARGET == HWY_AVX3_DL          ? "avx512vnni"
                                   : HWY_TARGET == HWY_AVX3           ? "avx512"
                                   : HWY_TARGET == HWY_AVX2           ? "avx2"
                                   : HWY_TARGET == HWY_SSE2           ? "sse2"
                                   : HWY_TARGET == HWY_NEON_BF16      ? "neondot"
                                   : (HWY_TARGET & HWY_ALL_NEON) != 0 ? "neon"
                                                                      : "generic";

constexpr Primitives kPrimitives{kName,
                                 multiply,
                                 multiply_cached,
                                 multiply_gathered,
                                 multiply_depthwise,
                                 load,
                                 store,
                                 find_loop,
                                 find_fold,
                                 exponentiate,
                                 softmax,
                                 normalize,
                                 scale,
                                 pack_quads,
                                 unpack_quads,
                                 apply_scales,
                                 find_packed_multiply,
                                 load_exponent_drops,
                                 multiply_mxfp4_row,
                                 group_bytes,
                                 rotate_row,
                                 encode_row,
                                 widen_nibbles,
                                 find_row_stream,
                                 multiply_integers};

}  // namespace tilefuse::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace tilefuse::cpu {

std::span<const Primitives* const> supported_primitives() {
  static const std::vector<const Primitives*> tables = [] {
    std::map<int64_t, const Primitives*> compiled;  // Highway gives the better targets the lower bits.
#define TILEFUSE_ADD_TARGET(target, space) compiled.emplace(target, &space::kPrimitives);
    HWY_VISIT_TARGETS(TILEFUSE_ADD_TARGET)
#undef TILEFUSE_ADD_TARGET
    std::vector<const Primitives*> supported;
    for (const auto& [target, table] : compiled) {
      if ((HWY_SUPPORTED_TARGETS & target) != 0) supported.push_back(table);
    }
    return supported;
  }();
  return tables;
}

}  // namespace tilefuse::cpu
#endif
