#pragma once

#include <algorithm>
#include <cmath>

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

  // Where the bins of one box take their samples along one axis of the images.
  struct Sampling {
    // A bilinear weight is the product of those of a tap along each axis.
    struct Tap {
      int64_t position;
      double weight;
    };

    double start;
    double bin;
    int64_t samples;  // In each bin.
    int64_t length;   // Of the axis.

    void for_each_tap(int64_t index, const auto& visit) const {
      const auto last = static_cast<double>(length - 1);
      bool leaves_image = false;
      for (int64_t sample = 0; sample < samples; ++sample) {
        const double within = (static_cast<double>(sample) + 0.5) / static_cast<double>(samples);
        const double center = start + (static_cast<double>(index) + within) * bin;
        if (const bool is_near = center >= -1 && center <= last + 1; !is_near) {
          leaves_image = true;
          continue;
        }
        const double inside = std::clamp(center, 0.0, last);
        const auto below = static_cast<int64_t>(inside);
        const double fraction = inside - std::floor(inside);
        visit(Tap{below, 1 - fraction});
        visit(Tap{std::min(below + 1, length - 1), fraction});
      }
      // Such samples are 0, which may be the maximum.
      if (leaves_image) visit(Tap{0, 0});
    }
  };
  // For `count` bins between two edges of a box.
  Sampling sampling(double from, double to, int64_t count, int64_t length) const;

  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
};

}  // namespace tilefuse::ir
