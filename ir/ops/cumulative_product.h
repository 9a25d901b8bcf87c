#pragma once

#include "ir/op.h"

namespace tilefuse::ir {

// Running products along `axis`, each with its own element unless `exclusive`.
struct CumulativeProduct {
  static constexpr std::string_view kName = "CumulativeProduct";
  int64_t axis = 0;
  bool exclusive = false;

  void fields(this auto& self, const auto& visit) {
    visit("axis", self.axis);
    visit("exclusive", self.exclusive);
  }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
};

}  // namespace tilefuse::ir
