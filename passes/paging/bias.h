// A term of an attention's scores that goes by position, as in ALiBi and T5.
#pragma once

#include "passes/paging/prover.h"

namespace tilefuse::passes {

// [..., queries, keys]
ir::Shape shape_of_scores(const ir::Node& attention);

// The row that the last position of the context has, which stands for all rows until a proof decides.
class Bias {
 public:
  // Nothing, unless the first few positions show one.
  static std::optional<Bias> find(Prover& prover, const ir::Node& attention);

  const ir::Value* side() const { return side_; }
  bool is_by_distance() const { return is_by_distance_; }
  // float32[heads, length], without the repeats of the last column.
  const ir::Tensor& table() const { return table_; }
  const Range& range() const { return range_; }

  // What the model has at this index of the scores, and what the table has for these positions.
  Element in_model(const Step& step, const Index& index) const;
  Element in_table(Cells& cells, Index head, const Affine& query, const Affine& key) const;

 private:
  Bias(Prover& prover, const ir::Value* side, ir::Shape shape)
      : prover_(&prover), side_(side), shape_(std::move(shape)) {}

  double sample(const Index& head, int64_t query, int64_t key) const;
  void tabulate(std::span<const Index> heads);

  Prover* prover_;
  const ir::Value* side_;
  ir::Shape shape_;
  bool is_by_distance_ = false;
  ir::Tensor table_;
  Range range_{};
};

}  // namespace tilefuse::passes
