#pragma once

#include <functional>
#include <vector>

#include "backend/cuda/context.h"

namespace tilefuse::cuda {

// What a step does on the tensors that it is bound to. All is decided, so running it only makes calls.
struct Commands {
  std::vector<std::function<void()>> calls;
  std::vector<Memory> memory;  // That they use.
  int64_t workspace_bytes = 0;
  bool can_be_captured = true;
  std::string collective;  // If it is one, what all the ranks must agree on.
};

template <ItemKernel Kernel>
Grid grid_of(const Kernel& kernel) {
  return {ceil_div(kernel.count, kMostThreads)};
}

// Writes the Commands of one step.
class Encoder {
 public:
  Encoder(Context& context, const runtime::Plan& plan, const runtime::Step& step,
          const ir::Evaluation& tensors, const FaultReporter& faults);

  Context& context() const { return context_; }
  const runtime::Step& step() const { return step_; }
  ir::Types input_types() const { return plan_.types_of(step_.inputs); }
  const FaultReporter& faults() const { return faults_; }

  // As they were bound, with the weights in the host's memory.
  const ir::Evaluation& tensors() const { return tensors_; }
  const ir::TensorView& output() const { return tensors_.output(); }
  // These are in the GPU's memory. A weight is uploaded when it is first asked for, and `holders` keep it
  // there.
  ir::TensorView input(size_t operand, std::vector<Memory>& holders) const;
  ir::TensorView input(size_t operand) { return input(operand, commands_.memory); }
  std::vector<ir::TensorView> inputs(size_t first, size_t end);
  std::vector<ir::TensorView> inputs(size_t first = 0) { return inputs(first, step_.inputs.size()); }
  // The weight that an input is a view of, if the view is the same in every run. Otherwise null.
  const SharedBytes* constant(size_t operand) const;

  // Memory until the step ends. If the workspace turns out too small, the step is encoded again.
  std::byte* scratch(int64_t bytes);
  ir::TensorView scratch(ElementType type, const ir::Extents& shape);

  Commands& commands() { return commands_; }
  void add(std::function<void()> call) { commands_.calls.push_back(std::move(call)); }
  // Later launches go to this stream, once it has caught up with the one that they went to so far.
  void continue_on(const Stream& stream);
  // The same, without waiting.
  void return_to(const Stream& stream) { stream_ = &stream; }
  const Stream& stream() const { return *stream_; }

  template <class Arguments>
  void launch(const Entry& entry, const Arguments& arguments, const Grid& grid) {
    if (grid.blocks > 0) add([=, stream = stream_] { stream->launch(entry, grid, &arguments); });
  }
  template <class Kernel>
  void launch(const Kernel& kernel, const Grid& grid) {
    launch(entry_of<Kernel>(), kernel, grid);
  }
  void launch(const ItemKernel auto& kernel) { launch(kernel, grid_of(kernel)); }

 private:
  Context& context_;
  const runtime::Plan& plan_;
  const runtime::Step& step_;
  ir::Evaluation tensors_;
  FaultReporter faults_;
  const Stream* stream_;
  Commands commands_;
};

}  // namespace tilefuse::cuda
