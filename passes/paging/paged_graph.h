#pragma once

#include <array>
#include <map>

#include "ir/graph/graph.h"
#include "ir/paged_inputs.h"
#include "tilefuse/decoder_info.h"

namespace tilefuse::passes {

// A graph that is being built with the interface of ir/paged_inputs.h.
class PagedGraph : public ir::Graph {
 public:
  PagedGraph();

  // It is added when it is first asked for.
  ir::Size symbol(std::string_view name);
  ir::Size tokens() { return symbol("tokens"); }
  ir::Size wanted_logits() { return symbol("logits"); }

  // All states come before any index beyond the usual, and those in their order.
  ir::Value* add_state(StateInfo state, ir::Type type);
  void add_index(ir::paged::Index which);
  ir::Value* index(ir::paged::Index which) const { return indices_[which]; }

  ir::Value* integer(ir::Scalar number) {
    return add_constant(ir::Tensor::scalar(ElementType::kInt64, number));
  }
  ir::Value* cast(ir::Value* value, ElementType type);

  // The rows of the smallest table in which the tokens are looked up, or else the columns of the logits.
  int64_t vocabulary();
  const std::vector<StateInfo>& states() const { return states_; }

 private:
  std::map<std::string, ir::Size, std::less<>> symbols_;
  std::array<ir::Value*, ir::paged::kIndexCount> indices_{};
  std::vector<StateInfo> states_;
};

}  // namespace tilefuse::passes
