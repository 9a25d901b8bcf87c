#include "ir/graph/remarks.h"

namespace tilefuse::ir {

void Remarks::record(std::string_view fusion, const Origins& nodes, std::string obstacle) {
  const auto [entry, is_new] = positions_.try_emplace({std::string(fusion), nodes.names()}, remarks_.size());
  if (is_new) remarks_.push_back({std::string(fusion), entry->first.second});
  remarks_[entry->second].obstacle = std::move(obstacle);
}

}  // namespace tilefuse::ir
