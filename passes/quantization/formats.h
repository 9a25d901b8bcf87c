// The formats that a float weight can be quantized to.
#pragma once

#include <algorithm>
#include <span>
#include <string_view>
#include <vector>

#include "ir/minifloat.h"
#include "ir/quantization.h"

namespace tilefuse::passes {

struct WeightFormat {
  // `count` targets, evenly spaced.
  struct Search {
    float first = 0;
    float last = 0;
    int count = 0;
  };

  std::string_view name;
  ElementType codes;
  ElementType scale;
  int64_t block_size;      // Along K.
  bool has_square_blocks;  // Otherwise a block lies in one column.
  // Candidates for the code value that a block's most extreme element is scaled to. The one with the least
  // squared error is taken. A negative one, such as int4's -8, allows a negative scale, so that the extreme
  // always lands on the longer side of the integers' range.
  std::vector<float> targets;
  Search search = {};  // The same for calibration, which tries more.

  bool can_be_calibrated() const { return search.count > 0; }
  int bits() const { return ir::value_bits_of(codes); }
};

std::span<const WeightFormat> weight_formats();
// Null if there is none.
const WeightFormat* weight_format_named(std::string_view name);

// The nearest code to a number, for a type of at most 8 bits.
class Rounder {
 public:
  explicit Rounder(ElementType type)
      : minifloat_(ir::minifloat_of(type)),
        lowest_(static_cast<float>(ir::lowest_of(type).as_real())),
        largest_(static_cast<float>(ir::largest_of(type).as_real())) {}

  int encode(float x) const {
    constexpr float kNoFraction = 0x1.8p23F;  // Adding it rounds to a whole number.
    x = std::clamp(x, lowest_, largest_);
    return minifloat_ ? minifloat_->encode(x) : static_cast<int>(x + kNoFraction - kNoFraction);
  }
  float decode(int code) const { return minifloat_ ? minifloat_->decode(code) : static_cast<float>(code); }

  // The nearest code of less magnitude, for a code that is not zero.
  int toward_zero(int code) const {
    float x = decode(code);
    while (encode(x) == code) x -= x / 256;
    return encode(x);
  }

 private:
  const ir::Minifloat* minifloat_;
  float lowest_;
  float largest_;
};

}  // namespace tilefuse::passes
