// Most epilogues start by adding a bias or a residual, and many go on with a Relu of some kind. A product's
// inner loop can do that while its sums are still in registers, and if nothing else follows, write the result
// where it belongs.
#pragma once

#include <optional>
#include <vector>

#include "backend/cpu/vector_program.h"

namespace tilefuse::cpu {

class RegisterEpilogue {
 public:
  // Takes as much off the front of the epilogue as PostOps can do.
  explicit RegisterEpilogue(const ir::Program& epilogue);

  // With the same inputs, of which the first is now the result of the post-ops.
  const ir::Program& rest() const { return rest_; }
  // Whether an inner loop can read these inputs of the epilogue.
  bool suit(const ProgramInputs& inputs) const;
  // Whether post-ops that write to this output leave nothing to do.
  bool finish(const Matrix& output) const { return rest_.empty() && output.has_float_rows(); }
  PostOps post_ops(const ProgramInputs& inputs, const Matrix& to) const;

 private:
  std::vector<int> addends_;  // Positions among the epilogue's inputs, in the order in which they are added.
  std::optional<PostOps::Rectifier> rectifier_;
  ir::Program rest_;
};

}  // namespace tilefuse::cpu
