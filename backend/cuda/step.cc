#include "backend/cuda/step.h"

#include <algorithm>

#include "backend/cuda/kernels/movement.h"
#include "backend/cuda/steps/steps.h"
#include "ir/ops/collective.h"
#include "ir/ops/transfer.h"
#include "support/error.h"

namespace tilefuse::cuda {
namespace {

// It goes through pinned memory of its own, so a graph holds none of the caller's addresses, which often
// change.
class Transfer final : public Step {
 public:
  Transfer(Context& context, const runtime::Plan& plan, const runtime::Step& step)
      : Step(context, plan, step), is_upload_(step.op.as<ir::Upload>() != nullptr) {}

  void bind(const ir::Evaluation& tensors) override {
    tensors_ = tensors;
    const ir::TensorView& far = is_upload_ ? tensors.output() : tensors.inputs[0];
    const int64_t bytes = ir::bytes_of(far.type, far.count());
    is_stale_ |= far.data != device_ || bytes != bytes_;
    device_ = far.data;
    bytes_ = bytes;
  }

  void begin() const override {
    if (is_upload_) std::copy_n(tensors_.inputs[0].data, bytes_, pinned_);
  }
  void end() const override {
    if (!is_upload_) std::copy_n(pinned_, bytes_, tensors_.output().data);
  }

 private:
  void write(Encoder& encoder) override {
    constexpr int64_t kMostForAKernel = 1 << 20;
    constexpr int64_t kWord = sizeof(Words);
    const Gpu& gpu = encoder.context().gpu;
    pinned_ =
        staging_.reserve(round_up(bytes_, kWord), [&](int64_t bytes) { return gpu.allocate_pinned(bytes); });
    const auto [from, to] = is_upload_ ? std::pair(pinned_, device_) : std::pair(device_, pinned_);
    // A slot is padded to whole words too.
    if (bytes_ <= kMostForAKernel && reinterpret_cast<uintptr_t>(device_) % kWord == 0)
      return encoder.launch(MoveWords{ceil_div(bytes_, kWord), &at<Words>(from), &at<Words>(to)});
    encoder.add([from, to, bytes = bytes_, &stream = encoder.stream()] { stream.copy(to, from, bytes); });
  }

  bool is_upload_;
  std::byte* device_ = nullptr;
  int64_t bytes_ = 0;
  GrowingBuffer staging_;
  std::byte* pinned_ = nullptr;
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
