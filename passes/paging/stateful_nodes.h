// The nodes of a decoder that carry something from step to step, and what takes their place in a paged graph.
#pragma once

#include <list>

#include "passes/paging/mask.h"
#include "passes/paging/paged_graph.h"

namespace tilefuse::passes {

class StatefulNodes {
 public:
  StatefulNodes(const Decoder& decoder, Prover& prover, const Paging& paging, PagedGraph& paged)
      : decoder_(decoder), prover_(prover), paging_(paging), paged_(paged) {}

  // What the node reads, but for its past and its mask.
  ir::Values operands_of(const ir::Node& node) const;
  // Proves the masks of these nodes, and gives the graph all the further inputs that they need.
  void add_states(std::span<const ir::Node* const> nodes);
  // From those operands for a step's tokens. If `rows` is given, the result has only those tokens.
  ir::Value* add(const ir::Node& node, const ir::Values& operands, ir::Value* rows);

 private:
  const CausalScores& scores_of(const ir::Node& attention);
  void check_appended(const Cache& cache);
  void check_trimmed(const Cache& cache);
  void add_pool(const Cache& cache, bool holds_keys, int64_t window);
  void add_slots(const ir::Node& node, const ir::Value* past);

  ir::Value* add_attention(const ir::Node& node, const ir::Values& operands, ir::Value* rows);
  ir::Value* add_convolution(const ir::Node& node, const ir::Values& operands, ir::Value* rows);
  ir::Value* add_linear_attention(const ir::Node& node, const ir::Values& operands, ir::Value* rows);
  ir::Value* add_recurrence(const ir::Op& op, const ir::Node& node, ir::Values operands);
  ir::Value* only(ir::Value* rows, ir::Value* value, int64_t axis = 0);
  void require_row_of_tokens(const ir::Node& node, const ir::Value* value, size_t axis);

  const Decoder& decoder_;
  Prover& prover_;
  const Paging& paging_;
  PagedGraph& paged_;
  std::list<std::pair<const ir::Node*, CausalScores>> proved_;
  std::unordered_map<const ir::Value*, ir::Value*> pools_;  // By past.
  std::unordered_set<const ir::Value*> windowed_;           // The pasts whose pools have tables of their own.
};

}  // namespace tilefuse::passes
