#include "backend/cpu/simd/products/float_loops.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "backend/cpu/simd/targets.h"
#include "ir/minifloat.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/simd/products/float_loops.cc"
#include <hwy/foreach_target.h>  // Includes this file once more for each target.

#include <hwy/highway.h>

#include "backend/cpu/simd/products/cached-inl.h"
#include "backend/cpu/simd/products/dense-inl.h"
#include "backend/cpu/simd/products/gathered-inl.h"

namespace tilefuse::cpu::HWY_NAMESPACE {

constexpr FloatLoops kLoops{
    .tile_rows = kTileRows,
    .multiply = dense::multiply<SingleTerms>,
    .multiply_keys = cached::multiply<cached::Keys>,
    .multiply_values = cached::multiply<cached::Values>,
    .multiply_gathered = gathered::multiply<>,
};

}  // namespace tilefuse::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace tilefuse::cpu {

Variants<FloatLoops> float_variants() { return {HWY_VISIT_TARGETS(TILEFUSE_VARIANT)}; }

}  // namespace tilefuse::cpu
#endif
