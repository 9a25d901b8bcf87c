#include "backend/cuda/step.h"

#include <algorithm>

#include "backend/cuda/kernels/movement.h"
#include "backend/cuda/steps/steps.h"
#include "ir/ops/collective.h"
#include "ir/ops/transfer.h"
#include "support/error.h"

namespace tilefuse::cuda {
namespace {

// It goes through memory of its own, so a graph holds none of the caller's addresses, which often change.
// That memory is pinned, or on the GPU if the caller's tensor is on one.
class Transfer final : public Step {
 public:
  Transfer(Context& context, const runtime::Plan& plan, const runtime::Step& step)
      : Step(context, plan, step), is_upload_(step.op.as<ir::Upload>() != nullptr) {}

  void bind(const ir::Evaluation& tensors) override {
    tensors_ = tensors;
    const ir::TensorView& inner = is_upload_ ? tensors.output() : tensors.inputs[0];
    const int64_t bytes = ir::bytes_of(inner.type, inner.count());
    is_stale_ |= inner.data != inner_ || bytes != bytes_;
    inner_ = inner.data;
    outer_ = is_upload_ ? tensors.inputs[0].data : tensors.output().data;
    bytes_ = bytes;
  }

  bool is_stale() const override { return is_stale_ || is_outer_on_gpu() != stages_on_gpu_; }

  void begin() const override {
    if (is_upload_) stage(staged_, outer_);
  }
  void end() const override {
    if (!is_upload_) stage(outer_, staged_);
  }

 private:
  bool is_outer_on_gpu() const { return bytes_ > 0 && Gpu::holder_of(outer_); }

  void stage(std::byte* to, const std::byte* from) const {
    if (stages_on_gpu_) return context_.compute.copy(to, from, bytes_);
    std::copy_n(from, bytes_, to);
  }

  void write(Encoder& encoder) override {
    constexpr int64_t kMostForAKernel = 1 << 20;
    constexpr int64_t kWord = sizeof(Words);
    const Gpu& gpu = context_.gpu;
    stages_on_gpu_ = is_outer_on_gpu();
    const int64_t padded = round_up(bytes_, kWord);
    staged_ = stages_on_gpu_
                  ? on_gpu_.reserve(padded, [&](int64_t bytes) { return gpu.allocate(bytes); })
                  : pinned_.reserve(padded, [&](int64_t bytes) { return gpu.allocate_pinned(bytes); });
    const auto [from, to] = is_upload_ ? std::pair(staged_, inner_) : std::pair(inner_, staged_);
    // A slot is padded to whole words too.
    if (bytes_ <= kMostForAKernel && reinterpret_cast<uintptr_t>(inner_) % kWord == 0)
      return encoder.launch(MoveWords{ceil_div(bytes_, kWord), &at<Words>(from), &at<Words>(to)});
    encoder.add([from, to, bytes = bytes_, &stream = encoder.stream()] { stream.copy(to, from, bytes); });
  }

  bool is_upload_;
  std::byte* inner_ = nullptr;  // In the GPU's arena.
  std::byte* outer_ = nullptr;  // In the host's, or the caller's.
  int64_t bytes_ = 0;
  bool stages_on_gpu_ = false;
  GrowingBuffer pinned_;
  GrowingBuffer on_gpu_;
  std::byte* staged_ = nullptr;
};

}  // namespace

Step::Step(Context& context, const runtime::Plan& plan, const runtime::Step& step)
    : context_(context), plan_(plan), step_(step), faults_(context.faults.reporter_for(plan, step)) {}

void Step::bind(const ir::Evaluation& tensors) {
  tensors_ = tensors;
  is_stale_ = true;
}

void Step::encode() {
  is_stale_ = true;
  Encoder encoder(context_, plan_, step_, tensors_, faults_);
  with_context([&] { return ir::describe(step_.nodes); }, [&] { write(encoder); });
  // Only now are the old ones let go, so that the weights stay.
  commands_ = std::move(encoder.commands());
  is_stale_ = commands_.workspace_bytes > context_.workspace_bytes;
}

void Step::write(Encoder& encoder) {
  const bool is_idle =
      std::ranges::all_of(tensors_.outputs, [](const ir::TensorView& output) { return output.count() == 0; });
  // The other ranks must learn of a collective even so, and the weights must stay for the next shapes.
  if (is_idle && !ir::is_collective(step_.op)) {
    encoder.commands().memory = commands_.memory;
  } else {
    kind_of(step_.op)->encode(encoder);
  }
}

std::unique_ptr<Step> make_step(Context& context, const runtime::Plan& plan, const runtime::Step& step) {
  if (ir::is_transfer(step.op)) return std::make_unique<Transfer>(context, plan, step);
  return std::make_unique<Step>(context, plan, step);
}

}  // namespace tilefuse::cuda
