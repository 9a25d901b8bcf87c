#include <initializer_list>
#include <set>

#include "ir/verifier.h"
#include "passes/passes.h"
#include "support/error.h"

namespace tilefuse::passes {
namespace {

using Pass = bool (*)(ir::Graph&, ir::Remarks&);

// Runs groups of passes to a fixed point. On a large graph each sweep is bound by memory, so a pass that has
// found nothing is not run again until the graph has changed.
class Driver {
 public:
  Driver(ir::Graph& graph, ir::Remarks& remarks) : graph_(graph), remarks_(remarks) {}

  void operator()(std::initializer_list<Pass> passes) {
    for (bool changed = true; changed;) {
      changed = false;
      for (const Pass pass : passes) changed |= apply(pass);
    }
  }
  // For a change that no pass has made.
  void note_change() { settled_.clear(); }

 private:
  bool apply(Pass pass) {
    if (!settled_.insert(pass).second || !pass(graph_, remarks_)) return false;
    ir::verify(graph_);
    note_change();
    return true;
  }

  ir::Graph& graph_;
  ir::Remarks& remarks_;
  std::set<Pass> settled_;
};

// What sharding needs to find: weights as codes in their matmuls, and norms and attention as single ops.
void optimize_model(ir::Graph& graph, const Options& options, ir::Remarks& remarks) {
  Driver run(graph, remarks);
  const Precision& precision = options.precision;
  choose_activations(graph, precision);
  // Codes must be recognised before folding can turn them into values.
  run({sink_dequantize, fold_constants, simplify, merge_common_nodes});
  quantize_weights(graph, precision);
  if (precision.weights) run.note_change();
  // Activations are rounded only inside a matmul that holds the codes.
  const Pass take_codes =
      options.fuse || precision.int8_activations == true ? fuse_dequantize : rejoin_quantized_operators;
  run({take_codes, fold_constants, simplify, merge_common_nodes});
  settle_activations(graph, remarks);
  run.note_change();
  run({tie_embeddings});
  run({decode_convolution_weights, fold_constants});

  // From the most specific to the most general: a Map would hide the patterns from the others.
  if (options.fuse) run({convolve_codes_as_floats, fold_into_convolutions, fold_constants});
  if (options.fuse) run({fuse_activations, fuse_normalization, fuse_rotary});
  if (options.fuse || options.pages_cache) run({fuse_attention});
  if (options.pages_cache) {
    run({group_heads, simplify, merge_common_nodes});
    graph = page_cache(graph, options.cache_type);
    run.note_change();
    run({fold_constants, simplify, merge_common_nodes});
  }
}

void optimize_shard(ir::Graph& graph, const Options& options, ir::Remarks& remarks) {
  Driver run(graph, remarks);
  if (options.ranks > 1) run({fold_constants, simplify, merge_common_nodes});
  if (widen_statistics(graph)) {
    run.note_change();
    run({fold_constants, simplify});
  }
  if (!options.fuse) return;
  // Only now, since ranks cannot share out the query heads within a group.
  run({group_heads, simplify, merge_common_nodes});
  // Likewise, so that ranks add their terms exactly.
  if (options.sums_scaled_codes_exactly)
    run({scale_integer_products, fold_constants, simplify, merge_common_nodes});
  run({hoist_all_reduce});
  run({merge_projections});
  run({fuse_elementwise, fold_constants, simplify});
  run({fuse_prologues});
  run({fuse_all_reduce});
}

void optimize_bodies(const ir::Graph& graph, const Options& options, ir::Remarks& remarks) {
  for (ir::Node* control : graph.controls()) {
    for (ir::Graph& body : control->bodies) {
      optimize_bodies(body, options, remarks);
      optimize_model(body, options, remarks);
      optimize_shard(body, options, remarks);
    }
  }
}

}  // namespace

Optimized optimize(ir::Graph graph, const Options& options, ir::Remarks& remarks) {
  if (!graph.controls().empty() && (options.ranks > 1 || options.pages_cache)) {
    fail(ErrorKind::kUnsupported, "{}, since {} loops, branches, or has a size that only a run can tell",
         options.pages_cache ? "its cache cannot be paged" : "it cannot be made tensor-parallel",
         ir::describe(graph.controls().front()->origins));
  }
  check_exclusions(graph, options.precision);
  optimize_bodies(graph, options, remarks);
  optimize_model(graph, options, remarks);
  Optimized result;
  if (options.ranks == 1) {
    result.shards.push_back(std::move(graph));
  } else {
    const Sharding sharding = choose_sharding(graph, options.ranks, remarks);
    for (int rank = 0; rank < options.ranks; ++rank)
      result.shards.push_back(make_shard(graph, sharding, rank));
    result.replicas = sharding.replicas;
    graph = {};  // Lets each weight go once the shards have packed or merged it.
  }
  for (ir::Graph& shard : result.shards) optimize_shard(shard, options, remarks);
  return result;
}

}  // namespace tilefuse::passes
