#include "backend/cpu/simd/products/int16_loops.h"

#define TILEFUSE_COMPUTES_ON_BYTES
#include "backend/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/simd/products/int16_loops.cc"
#include <hwy/foreach_target.h>  // Includes this file once more for each target.

#include <hwy/highway.h>

#include "backend/cpu/simd/products/int16-inl.h"

namespace tilefuse::cpu::HWY_NAMESPACE {
using int16::kLoops;
}  // namespace tilefuse::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace tilefuse::cpu {

Variants<Int16Loops> int16_variants() { return {HWY_VISIT_TARGETS(TILEFUSE_VARIANT)}; }

}  // namespace tilefuse::cpu
#endif
