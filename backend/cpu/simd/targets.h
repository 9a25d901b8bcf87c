// Include this before any of Highway's headers. Each target costs compile time, so only these are kept:
// AVX-512, AVX2 and SSE2 on x86, and NEON on Arm. SVE's vectors cannot be held in arrays, and NEON's better
// targets ask for more features than the loops use, so extension.h adds just those.
//
// A file that defines TILEFUSE_COMPUTES_ON_BYTES first is also compiled for the target that adds dot products
// and permutations of bytes.
#pragma once

#ifdef TILEFUSE_COMPUTES_ON_BYTES
#define TILEFUSE_REDUNDANT_TARGETS 0
#else
#define TILEFUSE_REDUNDANT_TARGETS HWY_AVX3_DL
#endif

#define HWY_DISABLED_TARGETS                                                                        \
  (TILEFUSE_REDUNDANT_TARGETS | HWY_AVX10_2 | HWY_AVX3_SPR | HWY_AVX3_ZEN4 | HWY_SSE4 | HWY_SSSE3 | \
   HWY_ALL_SVE | HWY_NEON_BF16 | HWY_NEON)
