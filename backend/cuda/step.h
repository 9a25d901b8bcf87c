#pragma once

#include "backend/cuda/encoder.h"

namespace tilefuse::cuda {

// A step on the GPU, as the queue runs it.
class Step : public runtime::Kernel {
 public:
  Step(Context& context, const runtime::Plan& plan, const runtime::Step& step);

  void bind(const ir::Evaluation& tensors) override;
  virtual bool is_stale() const { return is_stale_; }
  void encode();
  const Commands& commands() const { return commands_; }
  const ir::Origins& nodes() const { return step_.nodes; }

  // What is no part of a graph, before its launch and after it has finished. Either may enqueue more.
  virtual void begin() const {}
  virtual void end() const {}

 protected:
  virtual void write(Encoder& encoder);

  Context& context_;
  ir::Evaluation tensors_;
  bool is_stale_ = true;

 private:
  const runtime::Plan& plan_;
  const runtime::Step& step_;
  FaultReporter faults_;
  Commands commands_;
};

std::unique_ptr<Step> make_step(Context& context, const runtime::Plan& plan, const runtime::Step& step);

}  // namespace tilefuse::cuda
