// Compiles inner loops for an extension: one of Highway's targets, with CPU features for which Highway has no
// target. Each extension has a source file, which defines these and then includes this header first:
//
//   TILEFUSE_EXTENSION           its namespace, in the place of the target's       N_NEON_DOT
//   TILEFUSE_EXTENSION_BASE      the target                                        HWY_NEON_WITHOUT_AES
//   TILEFUSE_EXTENSION_FEATURES  what it adds, as a `target` attribute spells it   "+dotprod"
//
// It goes on to define its dot product (see products/quads-inl.h), and to include the loops that gain from
// it. Only those get the features. With a compiler flag, inline functions of the standard library would get
// them too, and the linker might pick that copy for every CPU.
#pragma once

#define HWY_BASELINE_TARGETS TILEFUSE_EXTENSION_BASE
#define HWY_COMPILE_ONLY_STATIC
#define TILEFUSE_COMPUTES_ON_BYTES
#include "backend/cpu/simd/targets.h"

#include <hwy/foreach_target.h>

#include <hwy/highway.h>

// Highway's operations stay the target's. They can be inlined wherever its features are among the caller's.
namespace hwy {
namespace TILEFUSE_EXTENSION = HWY_NAMESPACE;
}

#undef HWY_NAMESPACE
#define HWY_NAMESPACE TILEFUSE_EXTENSION

#ifdef HWY_TARGET_STR
#define TILEFUSE_ALL_FEATURES HWY_TARGET_STR "," TILEFUSE_EXTENSION_FEATURES
#else
#define TILEFUSE_ALL_FEATURES TILEFUSE_EXTENSION_FEATURES
#endif

#undef HWY_BEFORE_NAMESPACE
#define HWY_BEFORE_NAMESPACE() HWY_PUSH_ATTRIBUTES(TILEFUSE_ALL_FEATURES) static_assert(true)
#undef HWY_AFTER_NAMESPACE
#define HWY_AFTER_NAMESPACE() HWY_POP_ATTRIBUTES static_assert(true)

// What a file of loops defines once for all targets is defined where it is compiled on its own.
#undef HWY_ONCE
#define HWY_ONCE 0
