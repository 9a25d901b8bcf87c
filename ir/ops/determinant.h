#pragma once

#include "ir/graph/op.h"

namespace tilefuse::ir {

// From square matrices [..., n, n] to their determinants [...].
struct Determinant {
  static constexpr std::string_view kName = "Determinant";

  static Types infer(Inference& inference);
  static void evaluate(const Evaluation& evaluation);
  static bool map_axis(AxisMap& map) { return map.link(0, map.axis()); }
};

}  // namespace tilefuse::ir
