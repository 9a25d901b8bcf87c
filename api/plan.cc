#include "tilefuse/plan.h"

#include "api/bridge.h"
#include "runtime/plan_file.h"

namespace tilefuse {

Plan::Impl::Impl(runtime::Plan compiled)
    : plan(std::move(compiled)),
      inputs(api::to_public(plan.signature.inputs)),
      outputs(api::to_public(plan.signature.outputs)) {}

Plan Plan::load(const std::filesystem::path& path, const LoadOptions& options) {
  return Plan(
      std::make_shared<const Impl>(runtime::load_plan(path, api::find_device, options.verify_weights)));
}

bool Plan::is_plan_file(const std::filesystem::path& path) { return runtime::is_plan_file(path); }

void Plan::save(const std::filesystem::path& path) const { runtime::save_plan(impl_->plan, path); }

const std::vector<TensorInfo>& Plan::inputs() const { return impl_->inputs; }
const std::vector<TensorInfo>& Plan::outputs() const { return impl_->outputs; }

}  // namespace tilefuse
