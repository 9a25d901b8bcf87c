#pragma once

#include "backend/cuda/encoder.h"

namespace tilefuse::cuda {

// A step on the GPU, as the queue runs it.
class Step : public runtime::Kernel {
 public:
  Step(Context& context, const runtime::Plan& plan, const runtime::Step& step);

  void bind(const ir::Evaluation& tensors) override;
  bool is_stale() const { return is_stale_; }
  void encode();
  const Commands& commands() const { return commands_; }
  const ir::Origins& nodes() const { return step_.nodes; }

  // The host's share, before anything is enqueued and after all of it has finished.
  virtual void begin() const {}
  virtual void end() const {}

 protected:
  virtual void write(Encoder& encoder);

  ir::Evaluation tensors_;
  bool is_stale_ = true;

 private:
  Context& context_;
  const runtime::Plan& plan_;
  const runtime::Step& step_;
  FaultReporter faults_;
  Commands commands_;
};

std::unique_ptr<Step> make_step(Context& context, const runtime::Plan& plan, const runtime::Step& step);

}  // namespace tilefuse::cuda
