// The primitives that the source files here define for each instruction set.
#if defined(TILEFUSE_SIMD_ENTRIES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_ENTRIES_INL_H
#undef TILEFUSE_SIMD_ENTRIES_INL_H
#else
#define TILEFUSE_SIMD_ENTRIES_INL_H
#endif

#include <hwy/highway.h>

#include "backend/cpu/simd/primitives.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE {

void multiply_cached(const CachedProduct& product);
void multiply_gathered(const GatheredProduct& product);
void multiply_depthwise(const GatheredProduct& product);

void pack_quads(const float* numbers, int64_t depth, ElementType codes, uint32_t* to);
void unpack_quads(const PackedCodes& codes, int64_t depth, float* to);
void apply_scales(float* values, int64_t rows, int64_t padded_columns, int64_t stride, const Scales& scales);
PackedMultiply find_packed_multiply(ElementType codes, bool has_zeros);
bool load_exponent_drops(const std::byte* e8m0, int64_t count, float* to);
void multiply_mxfp4_row(const Product& product, const PackedCodes& codes, const Scales& drops);

int64_t group_bytes(int64_t group, ElementType weights);
void rotate_row(const float* from, int64_t depth, float* to);
void encode_row(const float* row, int64_t depth, const RowEncoding& encoding, std::byte* to);

void widen_nibbles(const PackedCodes& codes, int64_t depth, std::byte* to);
RowStream find_row_stream(ElementType codes, ElementType scales);
void multiply_integers(const IntegerProduct& product);

}  // namespace tilefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
