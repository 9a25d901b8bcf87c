#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ir/graph/origins.h"

namespace tilefuse::ir {

// A fusion that was made, or one that nearly applied.
struct Remark {
  std::string fusion;
  std::vector<std::string> nodes;
  std::string obstacle;  // Why it was not made; empty if it was.
};

// What `--explain` prints. Passes run more than once, so a later remark on the same fusion and the
// same nodes replaces the earlier one.
class Remarks {
 public:
  void record(std::string_view fusion, const Origins& nodes, std::string obstacle = "");

  std::span<const Remark> all() const { return remarks_; }

 private:
  std::vector<Remark> remarks_;
  std::map<std::pair<std::string, std::vector<std::string>>, size_t> positions_;
};

}  // namespace tilefuse::ir
