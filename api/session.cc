#include "tilefuse/session.h"

#include <algorithm>

#include "api/bridge.h"
#include "runtime/session.h"
#include "support/error.h"

namespace tilefuse {
namespace {

constexpr int kMaxThreads = 4096;

// Reuses `views`, so that a warm run does not allocate.
std::span<const ir::TensorView> view_all(std::span<const Tensor> tensors,
                                         std::vector<ir::TensorView>& views) {
  views.resize(tensors.size());
  std::ranges::transform(tensors, views.begin(), api::view_of);
  return views;
}

}  // namespace

struct Session::Impl {
  Impl(const std::shared_ptr<const runtime::Plan>& compiled, int threads)
      : plan(*compiled), session(compiled, api::find_device(plan.target), threads) {}

  const runtime::Plan& plan;
  runtime::Session session;
  std::vector<ir::TensorView> inputs;
  std::vector<ir::TensorView> outputs;
};

Session::Session(const Plan& plan, const SessionOptions& options) {
  if (options.threads < 0 || options.threads > kMaxThreads) {
    fail(ErrorKind::kInvalidArgument, "the number of threads is {}, but must be from 0 to {}",
         options.threads, kMaxThreads);
  }
  impl_ = std::make_unique<Impl>(std::shared_ptr<const runtime::Plan>(plan.impl_, &plan.impl_->plan),
                                 options.threads);
}

Session::Session(Session&&) noexcept = default;
Session& Session::operator=(Session&&) noexcept = default;
Session::~Session() = default;

std::vector<Tensor> Session::run(std::span<const Tensor> inputs) {
  std::vector<Tensor> outputs = allocate_outputs(inputs);
  run(inputs, outputs);
  return outputs;
}

std::vector<Tensor> Session::allocate_outputs(std::span<const Tensor> inputs) {
  std::vector<Tensor> outputs;
  for (const ir::Extents& shape : impl_->session.output_shapes(view_all(inputs, impl_->inputs))) {
    outputs.emplace_back(impl_->plan.signature.outputs[outputs.size()].type.element,
                         std::vector(shape.begin(), shape.end()));
  }
  return outputs;
}

void Session::run(std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
  impl_->session.run(view_all(inputs, impl_->inputs), view_all(outputs, impl_->outputs));
}

std::vector<double> Session::profile(std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
  std::vector<double> seconds(std::ranges::count(impl_->plan.steps, false, &runtime::Step::is_view));
  impl_->session.run(view_all(inputs, impl_->inputs), view_all(outputs, impl_->outputs), seconds);
  return seconds;
}

}  // namespace tilefuse
