#include "frontend/operators/registry.h"

namespace tilefuse::frontend {

const OperatorImporter* find_operator(std::string_view name) {
  static const OperatorTable table = [] {
    OperatorTable all;
    for (const auto group : {elementwise_operators, indexing_operators, linear_operators, reduction_operators,
                             shape_operators}) {
      all.merge(group());
    }
    return all;
  }();
  const auto found = table.find(name);
  return found == table.end() ? nullptr : &found->second;
}

}  // namespace tilefuse::frontend
