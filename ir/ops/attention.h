#pragma once

#include "ir/graph/op.h"

namespace tilefuse::ir {

// softmax(scores((query_scale * q) · (key_scale * k), sides...)) · v
//
// q is [..., queries, depth], k is [..., depth, keys] and v is [..., keys, width]; the leading axes
// broadcast. `scores` is the first product's epilogue, so any scale, mask or bias fits in it.
struct Attention {
  static constexpr std::string_view kName = "Attention";
  static constexpr size_t kOperands = 3;
  Program scores;
  double query_scale = 1;
  double key_scale = 1;
  // Whether weights that are NaN, as in a wholly masked row, count as zero.
  bool nan_is_zero = false;
  // Whether the last input, [..., 1], holds a score for each query that counts only in softmax's denominator.
  bool has_sinks = false;

  void fields(this auto& self, const auto& visit) {
    visit("scores", self.scores);
    visit("query_scale", self.query_scale);
    visit("key_scale", self.key_scale);
    visit("nan_is_zero", self.nan_is_zero);
    visit_optional(visit, "has_sinks", self.has_sinks);
  }
  template <class T>
  std::span<const T> sides(std::span<const T> inputs) const {
    return inputs.first(inputs.size() - (has_sinks ? 1 : 0)).subspan(kOperands);
  }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
  static bool map_axis(AxisMap& map);
};

}  // namespace tilefuse::ir
