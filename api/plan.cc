#include "tilefuse/plan.h"

#include <algorithm>
#include <mutex>

#include "api/bridge.h"
#include "ir/ops/collective.h"
#include "ir/paged_inputs.h"
#include "runtime/communicator.h"
#include "support/atomic_file.h"
#include "support/error.h"
#include "support/launcher.h"

namespace tilefuse {

Plan::Impl::Impl(runtime::Shards compiled, ModelInfo info, std::vector<std::filesystem::path> files)
    : shards(std::move(compiled)),
      model(std::move(info)),
      inputs(api::to_public(ir::paged::callers_inputs(shards.front().signature))),
      outputs(api::to_public(shards.front().signature.outputs)),
      sources(std::move(files)) {
  for (const size_t input : shards.front().updated_inputs()) {
    if (input < inputs.size()) inputs[input].is_updated = true;
  }
}

Plan::Impl::Impl(runtime::LoadedPlan loaded) : Impl(std::move(loaded.shards), std::move(loaded.model)) {
  weights_ = std::move(loaded.weights);
  checksum_ = loaded.checksum;
}

void Plan::Impl::prepare_to_run(const runtime::QueueOptions& options) const {
  runtime::Communicator* const communicator = options.communicator.get();
  const bool is_alone = shards.size() == 1 && (!communicator || communicator->world().size == 1);
  if (is_alone && std::ranges::any_of(shards.front().steps, ir::is_collective, &runtime::Step::op))
    refuse_to_run_alone("the plan has an all-reduce");
  if (!weights_) return;
  std::span<const runtime::Plan> own = shards;
  if (communicator) own = own.subspan(communicator->world().rank % shards.size(), 1);
  runtime::aborting_on_failure(communicator, [&] { weights_->read(own, options.threads); });
}

void Plan::Impl::save(const std::filesystem::path& path) const {
  check_replaceable(path, kPlanFiles, sources);
  if (weights_) weights_->read(shards);
  runtime::save_plan(shards, model, path);
}

uint64_t Plan::Impl::checksum() const {
  const std::scoped_lock lock(mutex_);
  if (!checksum_) checksum_ = runtime::checksum_of(shards, model);
  return *checksum_;
}

Plan::Plan(std::shared_ptr<const Impl> impl) : impl_(std::move(impl)) {
  if (!impl_) fail(ErrorKind::kInvalidArgument, "a plan comes from compiling or loading");
}

Plan Plan::load(const std::filesystem::path& path, const LoadOptions& options) {
  runtime::LoadedPlan loaded = runtime::load_plan(path, api::find_device);
  if (options.verify_weights) loaded.weights->read(loaded.shards);
  return Plan(std::make_shared<const Impl>(std::move(loaded)));
}

bool Plan::is_plan_file(const std::filesystem::path& path) { return runtime::is_plan_file(path); }

void Plan::save(const std::filesystem::path& path) const { impl_->save(path); }

const ModelInfo& Plan::model() const { return impl_->model; }
const std::vector<TensorInfo>& Plan::inputs() const { return impl_->inputs; }
const std::vector<TensorInfo>& Plan::outputs() const { return impl_->outputs; }
const std::vector<std::filesystem::path>& Plan::sources() const { return impl_->sources; }
const std::string& Plan::target() const { return impl_->shards.front().target; }
int Plan::ranks() const { return static_cast<int>(impl_->shards.size()); }

}  // namespace tilefuse
