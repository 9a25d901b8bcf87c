#pragma once

#include "ir/graph/op.h"

namespace tilefuse::ir {

// From (images[n, c, h, w], boxes[r, 4], each box's image[r]): [r, c, rows, columns]. A box is (x1, y1, x2,
// y2), and is cut into bins, each of which gives the mean of a grid of bilinear samples. It is an op because
// the number of samples may differ from box to box.
struct RoiAlign {
  static constexpr std::string_view kName = "RoiAlign";
  int64_t rows = 1;
  int64_t columns = 1;
  double scale = 1;        // From the boxes' coordinates to the images'.
  int64_t samples = 0;     // Along each side of a bin. With 0, one for each element that it covers.
  bool half_pixel = true;  // Otherwise boxes are not shifted by half an element, and cover at least one.
  bool takes_max = false;  // Of the weighted terms of the samples, in place of the mean.

  void fields(this auto& self, const auto& visit) {
    visit("rows", self.rows);
    visit("columns", self.columns);
    visit("scale", self.scale);
    visit("samples", self.samples);
    visit("half_pixel", self.half_pixel);
    visit("takes_max", self.takes_max);
  }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
};

}  // namespace tilefuse::ir
