#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/device.h"
#include "runtime/plan.h"

namespace tilefuse::runtime {

// Runs one plan, for one caller at a time. It owns the arena and the queue, and stays usable after a
// run has failed. Once it has seen the largest shapes, a run on tuned kernels allocates nothing.
class Session {
 public:
  Session(std::shared_ptr<const Plan> plan, const Device& device, const QueueOptions& options);

  // Checks the inputs, and gives the shapes of the outputs. They are valid until the next call.
  std::span<const ir::Extents> output_shapes(std::span<const ir::TensorView> inputs);

  // Does all that a run on these tensors needs beforehand. They are dense, and no output may overlap another
  // tensor, unless it is the input that it replaces.
  void bind(std::span<const ir::TensorView> inputs, std::span<const ir::TensorView> outputs);
  // Whether a run changes the inputs that are bound.
  bool writes_inputs() const { return writes_inputs_; }
  // Runs on whatever the tensors of the last successful `bind` now hold, as often as it is called.
  void execute(Trace* trace = nullptr) { queue_->run(kernels_, trace); }

 private:
  // A step that runs, and the tensors that its kernel is bound to.
  struct Binding {
    const Step* step;
    std::vector<ir::TensorView> inputs;
    std::vector<ir::TensorView> outputs;
    bool touches_caller_memory;
  };

  void check_outputs(std::span<const ir::TensorView> outputs) const;
  void check_overlaps(std::span<const ir::TensorView> inputs, std::span<const ir::TensorView> outputs);
  // Notes where the caller's tensors are, and says whether any has moved.
  bool note_addresses(std::span<const ir::TensorView> inputs, std::span<const ir::TensorView> outputs);
  void lay_out_arena();
  void bind_kernels(bool all);
  ir::TensorView view_of(ValueId id) const;

  std::shared_ptr<const Plan> plan_;
  std::unique_ptr<Queue> queue_;
  std::vector<std::unique_ptr<Kernel>> kernels_;
  std::vector<Binding> bindings_;  // One for each kernel.

  std::vector<int64_t> symbols_;
  std::vector<ir::Extents> output_shapes_;
  std::vector<std::byte*> caller_addresses_;  // The inputs', then the outputs'.
  std::vector<int64_t> slot_offsets_;
  GrowingBuffer arena_;
  std::byte* arena_address_ = nullptr;

  // Binding is skipped for as long as the shapes and the addresses stay the same.
  std::vector<int64_t> bound_symbols_;
  bool is_bound_ = false;

  std::vector<std::optional<size_t>> replaced_inputs_;  // For each output.
  bool updates_inputs_;
  bool writes_inputs_ = false;
};

}  // namespace tilefuse::runtime
