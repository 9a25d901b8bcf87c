#include "backend/cpu/simd/conv/code_loops.h"

#include <algorithm>
#include <array>
#include <utility>

#define TILEFUSE_COMPUTES_ON_BYTES
#include "backend/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/simd/conv/code_loops.cc"
#include <hwy/foreach_target.h>  // Includes this file once more for each target.

#include <hwy/highway.h>

#include "backend/cpu/simd/conv/codes-inl.h"

namespace tilefuse::cpu::HWY_NAMESPACE {
namespace {

constexpr CodeLoops kLoops{
    .code_bytes = sizeof(codes::Code),
    .strip_rows = 48,
    .encode_pixels = codes::encode_pixels,
    .widen_quads = codes::widen_quads,
    .multiply = codes::multiply<>,
};

}  // namespace
}  // namespace tilefuse::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace tilefuse::cpu {

Variants<CodeLoops> code_variants() { return {HWY_VISIT_TARGETS(TILEFUSE_VARIANT)}; }

}  // namespace tilefuse::cpu
#endif
