#include "frontend/random_keys.h"

#include <unordered_map>

#include "ir/ops/random.h"

namespace tilefuse::frontend {
namespace {

void rekey_repeats(ir::Graph& graph, std::unordered_map<int64_t, uint64_t>& uses_of_key) {
  for (ir::Node* node : graph.sorted_nodes()) {
    for (ir::Graph& body : node->bodies) rekey_repeats(body, uses_of_key);
    const auto* random = node->op().as<ir::Random>();
    if (!random || !random->takes_session_seed) continue;
    const uint64_t earlier_uses = uses_of_key[random->key]++;
    if (earlier_uses == 0) continue;
    ir::Random rekeyed = *random;
    rekeyed.key = static_cast<int64_t>(ir::split_mix(~random->key, earlier_uses));
    graph.replace(node->output(), graph.add(rekeyed, {}, node->origins));
  }
}

}  // namespace

void make_random_keys_unique(ir::Graph& model) {
  std::unordered_map<int64_t, uint64_t> uses_of_key;
  rekey_repeats(model, uses_of_key);
}

}  // namespace tilefuse::frontend
