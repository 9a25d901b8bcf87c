#include "tilefuse/plan.h"

#include "api/bridge.h"
#include "runtime/plan_file.h"
#include "support/error.h"

namespace tilefuse {

Plan::Impl::Impl(runtime::Shards compiled, std::optional<uint64_t> known_checksum)
    : shards(std::move(compiled)),
      inputs(api::to_public(shards.front().signature.inputs)),
      outputs(api::to_public(shards.front().signature.outputs)),
      checksum_(known_checksum) {
  for (const size_t input : shards.front().updated_inputs()) inputs[input].is_updated = true;
}

uint64_t Plan::Impl::checksum() const {
  const std::scoped_lock lock(mutex_);
  if (!checksum_) checksum_ = runtime::checksum_of(shards);
  return *checksum_;
}

Plan::Plan(std::shared_ptr<const Impl> impl) : impl_(std::move(impl)) {
  if (!impl_) fail(ErrorKind::kInvalidArgument, "a plan comes from compiling or loading");
}

Plan Plan::load(const std::filesystem::path& path, const LoadOptions& options) {
  auto [shards, checksum] = runtime::load_plan(path, api::find_device, options.verify_weights);
  return Plan(std::make_shared<const Impl>(std::move(shards), checksum));
}

bool Plan::is_plan_file(const std::filesystem::path& path) { return runtime::is_plan_file(path); }

void Plan::save(const std::filesystem::path& path) const { runtime::save_plan(impl_->shards, path); }

const std::vector<TensorInfo>& Plan::inputs() const { return impl_->inputs; }
const std::vector<TensorInfo>& Plan::outputs() const { return impl_->outputs; }
int Plan::ranks() const { return static_cast<int>(impl_->shards.size()); }

}  // namespace tilefuse
