#include <initializer_list>

#include "ir/verifier.h"
#include "passes/passes.h"

namespace tilefuse::passes {

void optimize(ir::Graph& graph, bool fuse, const Precision& precision, ir::Remarks& remarks) {
  using Pass = bool (*)(ir::Graph&, ir::Remarks&);
  const auto run_to_fixed_point = [&](std::initializer_list<Pass> passes) {
    for (bool changed = true; changed;) {
      changed = false;
      for (const Pass pass : passes) {
        if (!pass(graph, remarks)) continue;
        ir::verify(graph);
        changed = true;
      }
    }
  };

  check_exclusions(graph, precision);
  choose_activations(graph, precision);
  // Codes must be recognised before folding can turn them into values.
  run_to_fixed_point({sink_dequantize, fold_constants, simplify, merge_common_nodes});
  quantize_weights(graph, precision);
  // Activations are rounded only inside a matmul that holds the codes.
  const Pass take_codes =
      fuse || precision.int8_activations == true ? fuse_dequantize : rejoin_quantized_operators;
  run_to_fixed_point({take_codes, fold_constants, simplify, merge_common_nodes});
  settle_activations(graph, remarks);
  if (!fuse) return;
  // From the most specific to the most general: a Map would hide the patterns from the others.
  run_to_fixed_point({fuse_activations, fuse_normalization});
  run_to_fixed_point({fuse_attention});
  run_to_fixed_point({merge_projections});
  run_to_fixed_point({fuse_elementwise, fold_constants, simplify});
}

}  // namespace tilefuse::passes
