// How a tensor of codes stands for numbers:
//
//   value = (code - zero_point) * (scale * outer_scale)
//
// with one scale for each block of codes. Dequantize, Lookup, MatMul and Conv all read their operands this
// way.
#pragma once

#include <span>
#include <string>

#include "ir/graph/attributes.h"
#include "ir/graph/inference.h"
#include "ir/tensor.h"

namespace tilefuse::ir {

// An operand's inputs. T is a value, a type or a view; whatever the Encoding lacks is left empty.
template <class T>
struct QuantizedTensor {
  T codes;
  T scale{};        // Of the codes' rank, with one entry for each block.
  T zero_point{};   // Of the scale's shape, or a scalar.
  T outer_scale{};  // A scalar, by which NVFP4's 8-bit scales are multiplied.

  friend bool operator==(const QuantizedTensor&, const QuantizedTensor&) = default;
};

struct Encoding {
  // An extent in `block` that covers its whole axis.
  static constexpr int64_t kWhole = 0;

  bool has_scale = false;  // If not, the operand is a plain tensor, and nothing below counts.
  Axes block;              // An extent for each axis. The last block may be short.
  ElementType decoded = ElementType::kFloat32;
  bool has_zero_point = false;
  bool has_outer_scale = false;
  // A half-precision type that the values go through first, as when a model casts them to a wider one.
  ElementType rounded = ElementType::kFloat32;

  // `prefix` tells the operands of one op apart.
  void fields(this auto& self, const auto& visit, const std::string& prefix = "") {
    visit_optional(visit, prefix + "scaled", self.has_scale);
    if (!self.has_scale) return;
    visit(prefix + "block", self.block);
    visit_optional(visit, prefix + "decoded", self.decoded, ElementType::kFloat32);
    visit_optional(visit, prefix + "zero_point", self.has_zero_point);
    visit_optional(visit, prefix + "outer_scale", self.has_outer_scale);
    visit_optional(visit, prefix + "rounded", self.rounded, ElementType::kFloat32);
  }

  // The inputs that it takes besides the codes.
  size_t parameter_count() const { return has_scale ? 1 + has_zero_point + has_outer_scale : 0; }
  // The extent along an axis, counted from the last.
  int64_t block_from_end(size_t back) const {
    return back < block.size() ? block[block.size() - 1 - back] : kWhole;
  }

  template <class T>
  QuantizedTensor<T> parts(const T& codes, std::span<const T> parameters) const {
    if (!has_scale) return {codes};
    return {codes, parameters[0], has_zero_point ? parameters[1] : T(),
            has_outer_scale ? parameters[parameter_count() - 1] : T()};
  }
  // The codes, and then the parameters.
  template <class T>
  std::vector<T> inputs(const QuantizedTensor<T>& all) const {
    std::vector<T> present{all.codes};
    if (has_scale) present.push_back(all.scale);
    if (has_scale && has_zero_point) present.push_back(all.zero_point);
    if (has_scale && has_outer_scale) present.push_back(all.outer_scale);
    return present;
  }

  // Checks the parts against each other, and gives the type of the values.
  Type infer(Inference& inference, const QuantizedTensor<Type>& all) const;
  void decode(const QuantizedTensor<TensorView>& all, const TensorView& values) const;
  // A plain operand is its own values.
  Tensor values(const QuantizedTensor<TensorView>& all) const;

  friend bool operator==(const Encoding&, const Encoding&) = default;
};

// The two operands of a product, either of which may be quantized. The op's inputs are a, b, the parameters
// of a's encoding, those of b's, and then the side inputs of its epilogue.
struct EncodedOperands {
  Encoding a;
  Encoding b;

  void encoding_fields(this auto& self, const auto& visit) {
    self.a.fields(visit, "a_");
    self.b.fields(visit, "b_");
  }

  size_t operand_count() const { return 2 + a.parameter_count() + b.parameter_count(); }
  template <class T>
  std::span<const T> parameters(std::span<const T> inputs) const {
    return inputs.subspan(2, operand_count() - 2);
  }
  template <class T>
  QuantizedTensor<T> left(std::span<const T> inputs) const {
    return a.parts(inputs[0], parameters(inputs));
  }
  template <class T>
  QuantizedTensor<T> right(std::span<const T> inputs) const {
    return b.parts(inputs[1], parameters(inputs).subspan(a.parameter_count()));
  }
};

// Multiplies each whole block of kRotationBlock values by `factor` and by Hadamard's matrix H, whose entries
// are 1 and -1. As H H = 32 I, a product is unchanged if one operand takes a factor of 1/32 and the other
// of 1. But an outlier is spread over its block, and no longer costs its neighbours their precision.
inline constexpr int64_t kRotationBlock = 32;
void rotate_blocks(float* values, int64_t count, int64_t stride, float factor);

// The shape of the scales for codes of this shape.
Shape blocks_of(const Shape& codes, const Axes& block);

}  // namespace tilefuse::ir
