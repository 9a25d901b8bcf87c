// The stages from an imported graph to one for each rank, ready to be scheduled. Between two stages a caller
// may look at the graph, or clone it and run the copy.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "passes/driver/pass_manager.h"
#include "passes/paging/paging.h"
#include "passes/sharding/sharding.h"

namespace tilefuse::passes {

struct Precision {
  // Replaces float weights, in nested graphs too. Empty to leave them.
  std::function<void(ir::Graph& model)> quantize_weights;
  // float32, int8 or bfloat16. If unset, each matmul keeps what the model asks for.
  std::optional<ElementType> activations;
  // Patterns for the nodes to leave as they are.
  std::vector<std::string> excluded;
  // Whether `quantize_weights` never runs the model, so that stacks of weights need not be joined before it.
  bool reads_only_weights = false;
};

struct Options {
  bool fuse = true;
  Precision precision;
  int ranks = 1;  // To shard the model over.
  std::optional<Paging> paging = std::nullopt;
  bool sums_scaled_codes_exactly = true;  // Of the target. If not, an int32 product must stay one.
  bool takes_prologues = true;  // Of the target: its MatMul a RowPrologue, and its attention a Rotary.
};

struct Optimized {
  std::vector<ir::Graph> shards;  // One for each rank.
  std::vector<Replica> replicas;
  std::optional<DecoderInfo> decoder = std::nullopt;
};

// Folds constants, removes what does nothing, and moves each dequantization down to its reader.
void canonicalize(ir::Graph& graph, PassManager& passes, bool leaves_stacks = false);
// Lowers the precision as the options say, and hands all codes to the matmuls and gathers that read them.
void quantize(ir::Graph& graph, const Options& options, PassManager& passes);
// Folds batch norms into convolutions. `fuse` does so too, but not once their weights are quantized.
void fold_batch_norms(ir::Graph& graph, PassManager& passes);
// Recognises activations, norms and attention as single ops, and pages the cache if that is asked for.
std::optional<DecoderInfo> fuse(ir::Graph& graph, const Options& options, PassManager& passes);
// Makes a graph for each rank, and in each the fusions that would have hidden the model's structure from
// sharding.
Optimized shard(ir::Graph graph, const Options& options, PassManager& passes);

// Throws Unpageable if a canonical graph cannot be paged.
void try_paging(const ir::Graph& graph, const Paging& paging);

// All four, in that order.
Optimized optimize(ir::Graph graph, const Options& options, PassManager& passes);

}  // namespace tilefuse::passes
