// The inner loops are the only code that is compiled for several instruction sets. Everything above them
// (microkernels, tiles, batches, programs) is written once, in ordinary C++.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "backend/cpu/simd/conv/code_loops.h"
#include "backend/cpu/simd/conv/conv_loops.h"
#include "backend/cpu/simd/products/decode_loops.h"
#include "backend/cpu/simd/products/float_loops.h"
#include "backend/cpu/simd/products/int16_loops.h"
#include "backend/cpu/simd/products/integer_loops.h"
#include "backend/cpu/simd/vector_loops.h"

namespace tilefuse::cpu {

// The best variant of each family of loops that some CPU features allow. Families are chosen apart, so a
// feature that helps only some, as VNNI helps integer products, needs variants of only those.
struct InstructionSet : VectorLoops {
  std::string_view name;
  FloatLoops floats;
  DecodeLoops decoding;
  IntegerLoops integers;
  Int16Loops int16;
  ConvLoops convolving;
  CodeLoops codes;
  std::optional<Bfloat16Loops> bfloat16{};
};

// Those that this CPU can run, from the fastest to the baseline.
std::span<const InstructionSet> supported_instruction_sets();

}  // namespace tilefuse::cpu
