#include "backend/cpu/simd/conv/conv_loops.h"

#include <algorithm>
#include <array>
#include <utility>

#include "backend/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/simd/conv/conv_loops.cc"
#include <hwy/foreach_target.h>  // Includes this file once more for each target.

#include <hwy/highway.h>

#include "backend/cpu/simd/conv/depthwise-inl.h"
#include "backend/cpu/simd/conv/winograd-inl.h"

namespace tilefuse::cpu::HWY_NAMESPACE {
namespace {

constexpr ConvLoops kLoops{
    .find_depthwise = depthwise::find,
    .transform_inputs = cells::transform_inputs,
    .multiply_terms = cells::multiply_terms,
    .transform_sums = cells::transform_sums,
};

}  // namespace
}  // namespace tilefuse::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace tilefuse::cpu {

Variants<ConvLoops> conv_variants() { return {HWY_VISIT_TARGETS(TILEFUSE_VARIANT)}; }

}  // namespace tilefuse::cpu
#endif
