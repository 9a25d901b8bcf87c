// Reads constant tensors at indices that vary over a cell. A table is scanned in full, and taken as a formula
// only for as far as its elements follow one.
#pragma once

#include <map>
#include <tuple>

#include "ir/tensor.h"
#include "passes/paging/element.h"

namespace tilefuse::passes {

using Index = std::vector<Affine>;

class Tables {
 public:
  // The table must outlive this.
  Element look_up(Cells& cells, const ir::Tensor& table, Index index);

 private:
  // Up to `last`, each element is `step` more than the one before.
  struct Progression {
    int64_t first;
    int64_t last;
    Element start;
    ir::Integer step;
  };
  using Line = std::vector<Progression>;

  static Line scan(int64_t length, const std::function<Element(int64_t)>& element_at);
  // Of a matrix whose elements depend only on column - row, as a causal mask's do. Empty for any other.
  static Line scan_diagonals(const ir::TensorView& matrix);
  static Element look_up(Cells& cells, const Line& line, const Affine& position);

  // By table, offset and the axes that vary.
  std::map<std::tuple<const ir::Tensor*, int64_t, std::vector<size_t>>, Line> lines_;
};

}  // namespace tilefuse::passes
