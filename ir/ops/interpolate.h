#pragma once

#include "ir/graph/op.h"

namespace tilefuse::ir {

// From (images[n, c, spatial...], points[n, p, groups, spatial axes], weights[n, p, groups]): [n, p, c]. Each
// group of consecutive channels is read at its point by linear interpolation, and multiplied by its weight. A
// point counts in elements along each axis, and an image is 0 outside its bounds.
struct Interpolate {
  static constexpr std::string_view kName = "Interpolate";

  static Types infer(Inference& inference);
  static void evaluate(const Evaluation& evaluation);
  static bool map_axis(AxisMap& map) {
    return map.axis() < 2 && map.link(1, map.axis()) && map.link(2, map.axis()) &&
           (map.axis() == 1 || map.link(0, 0));
  }
};

}  // namespace tilefuse::ir
