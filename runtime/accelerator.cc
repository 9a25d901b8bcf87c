#include "runtime/accelerator.h"

namespace tilefuse::runtime {

std::vector<bool> touched_by_host(const Plan& plan) {
  const size_t inputs = plan.signature.inputs.size();
  std::vector<bool> is_touched(inputs + plan.outputs.size());
  const auto touch = [&](std::span<const ValueId> ids) {
    for (const ValueId id : ids) {
      const Buffer buffer = plan.values[id].buffer;
      if (buffer.kind == Buffer::Kind::kInput) is_touched[buffer.index] = true;
      if (buffer.kind == Buffer::Kind::kOutput) is_touched[inputs + buffer.index] = true;
    }
  };
  for (const Step& step : plan.steps) {
    if (step.is_on_device || step.is_view()) continue;
    touch(step.inputs);
    touch(step.outputs);
  }
  return is_touched;
}

}  // namespace tilefuse::runtime
