// Every rank in a graph is static, but in ONNX a rank may depend on a size. The importer then settles the
// question from hints of the sizes, or by what is usual, and a guard refuses the runs that differ.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "ir/sizes/size.h"

namespace tilefuse::frontend {

// Values of symbols, by their names, which stay the same from one import of a model to the next.
using Hints = std::map<std::string, int64_t>;

// Nothing, unless each of its symbols has a hint, and those give it a value.
std::optional<int64_t> evaluate(const ir::Size& size, const Hints& hints);
std::vector<std::string> symbol_names(const ir::Size& size);

// That `margin` is at least 0 in every run.
struct Guard {
  ir::Size margin;
  bool can_be_probed = false;  // Whether it decides a rank in the main graph.

  bool is_refuted_by(const Hints& sizes) const { return evaluate(margin, sizes).value_or(0) < 0; }
  bool is_decided_by(const Hints& sizes) const { return evaluate(margin, sizes).has_value(); }
  friend bool operator==(const Guard&, const Guard&) = default;
};

}  // namespace tilefuse::frontend
