#include "passes/stages.h"

#include "passes/driver/extract.h"
#include "passes/passes.h"
#include "passes/quantization/activations.h"
#include "support/error.h"

#define PASS(function) (Pass{#function, function})

namespace tilefuse::passes {
namespace {

constexpr Pass kFold = PASS(fold_constants);
constexpr Pass kSimplify = PASS(simplify);
constexpr Pass kMerge = PASS(merge_common_nodes);

void fuse_within_shard(ir::Graph& graph, const Options& options, PassManager& passes) {
  if (options.ranks > 1) passes.run(graph, {kFold, kSimplify, kMerge});
  bool has_widened = false;
  passes.step("widen_statistics", graph, [&] { has_widened = widen_statistics(graph); });
  if (has_widened) passes.run(graph, {kFold, kSimplify});
  if (!options.fuse) return;
  // Ranks cannot share out the query heads of a group, so grouping them has to wait until now.
  passes.run(graph, {PASS(group_heads), kSimplify, kMerge});
  // Ranks must add their terms of an integer product while those are exact, so scaling them has to wait too.
  if (options.sums_scaled_codes_exactly)
    passes.run(graph, {PASS(scale_integer_products), kFold, kSimplify, kMerge});
  passes.run(graph, {PASS(hoist_all_reduce)});
  // A merged gate saves a step, which matters for a few tokens. For many, its own epilogue writes half as
  // much.
  const bool merges_gates = options.takes_prologues && options.paging;
  passes.run(graph, {merges_gates ? PASS(merge_projections_and_gates) : PASS(merge_projections)});
  passes.run(graph, {PASS(compare_in_floats), kFold});
  passes.run(graph, {PASS(fuse_elementwise), kFold, kSimplify});
  passes.run(graph, {PASS(fuse_prologues)});
  if (options.takes_prologues)
    passes.run(graph, {PASS(fuse_row_prologues), PASS(fuse_rotary_into_attention)});
  passes.run(graph, {PASS(fuse_all_reduce)});
}

void require_straight_line(const ir::Graph& graph, const Options& options) {
  if (graph.controls().empty()) return;
  const std::string reason = fmt::format("{} loops, branches, or has a size that only a run can tell",
                                         ir::describe(graph.controls().front()->origins));
  if (options.ranks > 1) fail(ErrorKind::kUnsupported, "it cannot be made tensor-parallel, since {}", reason);
  if (options.paging) throw Unpageable(reason);
}

}  // namespace

void canonicalize(ir::Graph& model, PassManager& passes, bool leaves_stacks) {
  passes.stage("canonicalize", model, [&](ir::Graph& graph) {
    // Codes must be recognised before folding can turn them into values.
    const auto clean_up = [&] {
      passes.run(graph, {PASS(index_experts), PASS(sink_dequantize),
                         leaves_stacks ? PASS(fold_all_but_stacks) : kFold, kSimplify, kMerge});
    };
    clean_up();
    const uint64_t revision = graph.revision();
    passes.run(graph, {PASS(raise_experts)});
    if (graph.revision() == revision) return;
    graph = extract(graph, outputs_of(graph));  // Nothing counts each expert's tokens any more.
    clean_up();
  });
}

void quantize(ir::Graph& model, const Options& options, PassManager& passes) {
  const Precision& precision = options.precision;
  // Activations are rounded only inside a matmul that holds the codes.
  const Pass take_codes =
      options.fuse || precision.activations.value_or(ElementType::kFloat32) != ElementType::kFloat32
          ? PASS(fuse_dequantize)
          : PASS(rejoin_quantized_operators);
  passes.enter("quantize");
  passes.step("choose_activations", model, [&] {
    if (precision.activations) choose_activations(model, *precision.activations, precision.excluded);
  });
  passes.step("quantize_weights", model, [&] {
    if (precision.quantize_weights) precision.quantize_weights(model);
  });
  passes.stage("quantize", model, [&](ir::Graph& graph) {
    passes.run(graph, {take_codes, kFold, kSimplify, kMerge});
    passes.step("settle_activations", graph, [&] { settle_activations(graph, passes.remarks()); });
    passes.run(graph, {PASS(tie_embeddings)});
  });
}

void fold_batch_norms(ir::Graph& graph, PassManager& passes) {
  passes.run(graph, {PASS(fold_into_convolutions), kFold, kSimplify, kMerge});
}

std::optional<DecoderInfo> fuse(ir::Graph& model, const Options& options, PassManager& passes) {
  std::optional<DecoderInfo> decoder;
  passes.stage("fuse", model, [&](ir::Graph& graph) {
    // From the most specific to the most general: a Map would hide the patterns from the others.
    if (options.fuse) {
      passes.run(graph, {PASS(keep_images_in_codes), kFold});
      passes.run(graph,
                 {PASS(spell_out_image_scales), PASS(fold_into_convolutions), kFold, kSimplify, kMerge});
      passes.run(graph, {PASS(raise_tiny_weights), PASS(widen_transposed_convolutions), kFold});
      passes.run(graph, {PASS(fuse_activations), PASS(fuse_normalization), PASS(fuse_rotary)});
    }
    if (options.fuse || options.paging) passes.run(graph, {PASS(fuse_attention)});
    if (!options.paging) return;
    passes.run(graph, {PASS(group_heads), kSimplify, kMerge});
    passes.step("page_cache", graph, [&] { decoder = page_cache(graph, *options.paging); });
    passes.run(graph, {kFold, kSimplify, kMerge});
  });
  return decoder;
}

Optimized shard(ir::Graph model, const Options& options, PassManager& passes) {
  Optimized result;
  result.shards.resize(options.ranks);
  if (options.ranks == 1) {
    result.shards[0] = std::move(model);
  } else {
    Sharding sharding;
    passes.stage("shard", model, [&](ir::Graph& graph) {
      passes.step("choose_sharding", graph,
                  [&] { sharding = choose_sharding(graph, options.ranks, passes.remarks()); });
      for (int rank = 0; ir::Graph& own : result.shards)
        passes.step("make_shard", own, [&] { own = make_shard(graph, sharding, rank++); });
    });
    result.replicas = std::move(sharding.replicas);
    model = {};  // Lets each weight go once the shards have packed or merged it.
  }
  for (ir::Graph& own : result.shards)
    passes.stage("shard", own, [&](ir::Graph& graph) { fuse_within_shard(graph, options, passes); });
  return result;
}

void try_paging(const ir::Graph& graph, const Paging& paging) {
  const Options options{.paging = paging};
  require_straight_line(graph, options);
  ir::Remarks unread;
  PassManager passes(unread);
  ir::Graph copy = graph.clone();
  quantize(copy, options, passes);
  fuse(copy, options, passes);
}

Optimized optimize(ir::Graph graph, const Options& options, PassManager& passes) {
  canonicalize(graph, passes, options.precision.reads_only_weights);
  require_straight_line(graph, options);
  quantize(graph, options, passes);
  std::optional<DecoderInfo> decoder = fuse(graph, options, passes);
  Optimized result = shard(std::move(graph), options, passes);
  result.decoder = std::move(decoder);
  return result;
}

}  // namespace tilefuse::passes
