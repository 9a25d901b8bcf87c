// Ops that turn codes into numbers. Quantizing needs none of its own: it is a division, a rounding and a
// cast.
#pragma once

#include "ir/graph/op.h"
#include "ir/quantization.h"

namespace tilefuse::ir {

// Whether a constant Dequantize that gives this type is left to the run. A bias or a scalar is folded, but a
// weight is never stored as its values.
bool is_kept_as_codes(const Type& values);

// The values of (codes, parameters...).
struct Dequantize {
  static constexpr std::string_view kName = "Dequantize";
  Encoding encoding;

  void fields(this auto& self, const auto& visit) { self.encoding.fields(visit); }
  template <class T>
  QuantizedTensor<T> operand(std::span<const T> inputs) const {
    return encoding.parts(inputs[0], inputs.subspan(1));
  }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
  bool map_axis(AxisMap& map) const {
    return map.link_encoded(encoding, operand(map.input_numbers()), map.from_end());
  }
};

// output[j..., k] = values[k, indices[j...]], from (codes, indices, parameters...). An embedding is a
// column here, so that the table can be the very weight that a matmul reads.
struct Lookup {
  static constexpr std::string_view kName = "Lookup";
  Encoding encoding;
  // Says that the table was stored after rotate_blocks along k, which is undone.
  bool rotated = false;

  void fields(this auto& self, const auto& visit) {
    self.encoding.fields(visit);
    visit_optional(visit, "rotated", self.rotated);
  }
  template <class T>
  QuantizedTensor<T> table(std::span<const T> inputs) const {
    return encoding.parts(inputs[0], inputs.subspan(2));
  }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
  static OpTraits traits() { return {.indexed_axis = 1}; }
  static bool map_axis(AxisMap& map) { return map.from_end() > 0 && map.link(1, map.axis()); }
};

}  // namespace tilefuse::ir
