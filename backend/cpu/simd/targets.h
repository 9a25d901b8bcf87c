// Include this before any of Highway's headers. Each target costs compile time, so only these are kept:
// AVX-512 with and without VNNI, AVX2 and SSE2 on x86, and NEON with and without dot products on Arm.
// SVE's vectors cannot be held in arrays.
#pragma once

#define HWY_DISABLED_TARGETS \
  (HWY_AVX10_2 | HWY_AVX3_SPR | HWY_AVX3_ZEN4 | HWY_SSE4 | HWY_SSSE3 | HWY_ALL_SVE | HWY_NEON)
