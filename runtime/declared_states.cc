#include "runtime/declared_states.h"

#include <set>

#include "ir/ops/elementwise.h"
#include "ir/ops/indexing.h"
#include "ir/ops/paged_attention.h"
#include "ir/ops/quantized.h"
#include "ir/ops/transfer.h"
#include "ir/paged_inputs.h"
#include "support/error.h"

namespace tilefuse::runtime {
namespace {

// The rows of the smallest table in which the tokens are looked up.
std::optional<int64_t> embedding_rows(const Plan& plan) {
  std::optional<int64_t> fewest;
  std::set<ValueId> tokens{ir::paged::kTokens};
  for (const Step& step : plan.steps) {
    const auto* elementwise = step.op.as<ir::Elementwise>();
    const bool passes_on = step.is_view() || ir::is_transfer(step.op) ||
                           (elementwise && elementwise->function == ir::Function::kCast);
    if (passes_on && tokens.contains(step.inputs[0])) tokens.insert(step.outputs[0]);
    const auto* gather = step.op.as<ir::Gather>();
    if ((!gather && !step.op.as<ir::Lookup>()) || !tokens.contains(step.inputs[1])) continue;
    const std::optional<int64_t> rows =
        plan.values[step.inputs[0]].type.shape[gather ? gather->axis : 1].constant();
    if (rows && (!fewest || rows < fewest)) fewest = rows;
  }
  return fewest;
}

}  // namespace

void check_decoder(const DecoderInfo& decoder, const ir::Signature& signature) {
  const auto is_within = [](int64_t number, int64_t least) { return number >= least && number <= INT32_MAX; };
  bool is_valid = is_within(decoder.vocabulary, 1) && is_within(decoder.context, 1) &&
                  is_within(decoder.restart_length, 0);
  std::set<std::string_view> inputs;
  for (const ir::Port& input : signature.inputs) inputs.insert(input.name);
  for (const auto& [input, kind, window] : decoder.states)
    is_valid &= inputs.erase(input) == 1 && is_within(window, kind == StateInfo::Kind::kWindowed ? 1 : 0);
  if (!is_valid) fail(ErrorKind::kInvalidPlan, "its states or limits do not suit it");
}

std::optional<DecoderInfo> infer_decoder(const Plan& plan) {
  const ir::Signature& signature = plan.signature;
  const auto attention = std::ranges::find(plan.steps, ir::kKindOf<ir::PagedAttention>,
                                           [](const Step& step) { return step.op.kind(); });
  if (attention == plan.steps.end() || signature.outputs.size() != 1 || signature.outputs[0].type.rank() != 2)
    return std::nullopt;
  DecoderInfo decoder{embedding_rows(plan).value_or(signature.outputs[0].type.shape[1].constant_term()),
                      attention->op.as<ir::PagedAttention>()->context};
  // All their layers share one table, so none can free a block.
  for (size_t input = ir::paged::kUsualIndexCount; input < signature.inputs.size(); ++input)
    decoder.states.push_back({signature.inputs[input].name});
  return decoder;
}

}  // namespace tilefuse::runtime
