// Ops that choose or order elements by their values, and give their positions as int64. In every order here
// NaN is above all numbers, and equal elements stay as they came.
#pragma once

#include "ir/graph/op.h"

namespace tilefuse::ir {

// Along the last axis, the positions of the `count` largest or smallest elements, the most extreme first.
struct TopPositions {
  static constexpr std::string_view kName = "TopPositions";
  Size count;
  bool largest = true;

  void fields(this auto& self, const auto& visit) {
    visit("count", self.count);
    visit("largest", self.largest);
  }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
  static bool map_axis(AxisMap& map) { return map.from_end() > 0 && map.link_broadcasts(); }
};

// The positions of a matrix's rows, in ascending lexicographic order.
struct RowOrder {
  static constexpr std::string_view kName = "RowOrder";

  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
};

// Where a vector of bools is true. It is an error unless that is in exactly `count` places.
struct TruePositions {
  static constexpr std::string_view kName = "TruePositions";
  Size count;

  void fields(this auto& self, const auto& visit) { visit("count", self.count); }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
};

// Non-maximum suppression, in float32. For each batch and class it visits the boxes whose score is above the
// score threshold, best first. It keeps each whose intersection over union (IoU) with every box kept so far
// is at most the IoU threshold.
//
//   inputs   boxes [batch, n, 4], as two opposite corners   scores [batch, class, n]
//            the IoU threshold                              the score threshold, which may be left out
//   output   [batch, class, count]: the first boxes that are kept, and then -1
struct SuppressBoxes {
  static constexpr std::string_view kName = "SuppressBoxes";
  enum Input : size_t { kBoxes, kScores, kMostOverlap, kLeastScore };
  Size count;

  void fields(this auto& self, const auto& visit) { visit("count", self.count); }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
};

}  // namespace tilefuse::ir
