#pragma once

#include "ir/graph/op.h"

namespace tilefuse::ir {

// From (x, cos, sin), whose leading axes broadcast. The first values of each row of x, as many as there are
// angles, form pairs (a, b), which become (a * cos - b * sin, b * cos + a * sin). The rest pass through.
// Each value has an angle of its own, since exporters do not say that those of a pair are equal.
struct Rotary {
  static constexpr std::string_view kName = "Rotary";
  // If set, a pair is two neighbours. Otherwise it is one value from each half of the rotated part.
  bool interleaved = false;

  void fields(this auto& self, const auto& visit) { visit("interleaved", self.interleaved); }

  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
  static bool map_axis(AxisMap& map) { return map.from_end() > 0 && map.link_broadcasts(); }
};

// `rows` with its leading axes broadcast to those of `result`, and its last left alone.
TensorView broadcast_rows(const TensorView& rows, Extents result);

}  // namespace tilefuse::ir
