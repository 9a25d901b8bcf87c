#pragma once

#include "ir/graph/op.h"

namespace tilefuse::ir {

// From (images[n, c, h, w], boxes[r, 5]): [r, c, rows, columns]. A box is (image, x1, y1, x2, y2), with both
// corners inside it. It is rounded to whole elements and cut into bins, each of which gives the largest
// element that it touches, or 0 if it lies outside the image.
struct RoiPool {
  static constexpr std::string_view kName = "RoiPool";
  int64_t rows = 1;
  int64_t columns = 1;
  double scale = 1;  // From the boxes' coordinates to the images'.

  void fields(this auto& self, const auto& visit) {
    visit("rows", self.rows);
    visit("columns", self.columns);
    visit("scale", self.scale);
  }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
};

}  // namespace tilefuse::ir
