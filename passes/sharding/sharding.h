// Decides what each rank computes of a model, from the structure of its graph alone.
//
// A matmul with a weight is split along K where that lets the work before it be split too: by columns in an
// MLP, and by heads in attention. Any other is split by columns. The rest is computed whole on every rank.
#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "ir/graph/remarks.h"
#include "passes/sharding/split.h"

namespace tilefuse::passes {

struct SplitNode {
  enum class Role {
    kSummed,    // A matmul along K. An all-reduce makes it whole.
    kGathered,  // A matmul along its columns. An all-gather makes it whole.
    kInner,     // It computes the parts that its readers ask for, and is never whole.
  };

  Role role;
  Split split;
  std::vector<Interval> parts;  // For each rank, unless it is inner.
};

// Heavy work, or a large weight, that every rank has in full.
struct Replica {
  ir::Origins nodes;
  int64_t weight_bytes;
  std::string reason;
};

struct Sharding {
  std::unordered_map<const ir::Node*, SplitNode> nodes;
  std::vector<Replica> replicas;
};

// Throws kInvalidArgument for a graph that has collectives already.
Sharding choose_sharding(const ir::Graph& graph, int ranks, ir::Remarks& remarks);

// One rank's graph, with the same inputs and outputs.
ir::Graph make_shard(const ir::Graph& graph, const Sharding& sharding, int rank);

}  // namespace tilefuse::passes
