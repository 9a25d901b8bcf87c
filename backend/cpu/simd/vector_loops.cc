#include "backend/cpu/simd/vector_loops.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <utility>

#include "backend/cpu/simd/targets.h"
#include "ir/minifloat.h"
#include "ir/scalar.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/simd/vector_loops.cc"
#include <hwy/foreach_target.h>  // Includes this file once more for each target.

#include <hwy/highway.h>

#include "backend/cpu/simd/chain-inl.h"
#include "backend/cpu/simd/convert-inl.h"
#include "backend/cpu/simd/functions-inl.h"
#include "backend/cpu/simd/pool-inl.h"
#include "backend/cpu/simd/rows-inl.h"
#include "backend/cpu/simd/state-inl.h"

namespace tilefuse::cpu::HWY_NAMESPACE {

constexpr VectorLoops kLoops{
    .load = load,
    .store = store,
    .find_loop = find_loop,
    .run_chain = chain::run,
    .find_pool = find_pool,
    .blend = RowPool<float, Combining::kBlend>::run,
    .interleave = interleave,
    .find_fold = find_fold,
    .exponentiate = exponentiate,
    .softmax = softmax,
    .normalize = normalize,
    .scale = scale,
    .update_state = update_state,
};

}  // namespace tilefuse::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace tilefuse::cpu {

Variants<VectorLoops> vector_variants() { return {HWY_VISIT_TARGETS(TILEFUSE_VARIANT)}; }

}  // namespace tilefuse::cpu
#endif
