#include <initializer_list>

#include "ir/verifier.h"
#include "passes/passes.h"

namespace tilefuse::passes {

void optimize(ir::Graph& graph, bool fuse, ir::Remarks& remarks) {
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

  run_to_fixed_point({fold_constants, simplify, merge_common_nodes});
  if (!fuse) return;
  // From the most specific to the most general: a Map would hide the patterns from the others.
  run_to_fixed_point({fuse_activations, fuse_normalization});
  run_to_fixed_point({fuse_attention});
  run_to_fixed_point({merge_projections});
  run_to_fixed_point({fuse_elementwise, fold_constants, simplify});
}

}  // namespace tilefuse::passes
