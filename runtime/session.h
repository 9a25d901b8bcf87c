#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ir/ops/control.h"
#include "ir/ops/random.h"
#include "runtime/device.h"
#include "runtime/plan.h"
#include "support/overlap.h"

namespace tilefuse::runtime {

// Runs one plan, for one caller at a time. It owns the arena and the queue, and stays usable after a
// run has failed. Once it has seen the largest shapes, a run of one stage on tuned kernels allocates nothing.
class Session {
 public:
  Session(std::shared_ptr<const Plan> plan, const Device& device, const QueueOptions& options);

  // Throws unless the inputs suit the plan.
  void bind_symbols(std::span<const ir::TensorView> inputs);
  // Checks the inputs, and gives the shapes of the outputs, which must follow from theirs. They are valid
  // until the next call.
  std::span<const ir::Extents> output_shapes(std::span<const ir::TensorView> inputs);

  // Does all that a run on these tensors can do beforehand. They are dense, and no output may overlap another
  // tensor, unless it is the input that it replaces.
  void bind(std::span<const ir::TensorView> inputs, std::span<const ir::TensorView> outputs);
  // Whether a run changes the inputs that are bound.
  bool writes_inputs() const { return writes_inputs_; }
  // Runs on whatever the tensors of the last successful `bind` now hold, as often as it is called.
  void execute(Trace* trace = nullptr);

  // A whole run, which asks for its outputs once it knows their shapes.
  void run(std::span<const ir::TensorView> inputs, const ir::Allocate& allocate, Trace* trace = nullptr);

  // The symbols that the last run has bound, by name, with those of any body that it failed in.
  std::map<std::string, int64_t> sizes() const;

  // For the Random ops of all later runs.
  void set_random_state(const ir::RandomState& state) { *random_state_ = state; }

  // Memory for an input that the plan updates in place.
  std::shared_ptr<std::byte> allocate(int64_t bytes) { return queue_->allocate(bytes); }

 private:
  // A step that runs, and the tensors that it is bound to.
  struct Binding {
    const Step* step;
    std::vector<ir::TensorView> inputs;
    std::vector<ir::TensorView> outputs;
    bool touches_caller_memory;
  };

  struct LoadedStage {
    std::optional<Binding> control;
    std::vector<Session> bodies;  // Of that.
    // In a trace: the number of that step, and of the first kernel's.
    size_t control_number = 0;
    size_t first_number = 0;
    std::vector<std::unique_ptr<Kernel>> kernels;
    std::vector<Binding> bindings;  // One for each kernel.
    GrowingBuffer arena;
    GrowingBuffer device_arena;
  };

  // Counts its steps on from `step_number`.
  Session(std::shared_ptr<const Plan> plan, std::shared_ptr<Queue> queue, size_t& step_number);
  Session(std::shared_ptr<const Plan> plan, std::shared_ptr<Queue> queue, size_t&& step_number)
      : Session(std::move(plan), std::move(queue), step_number) {}

  void begin(std::span<const ir::TensorView> inputs, const ir::Allocate& allocate);
  void run_control(size_t stage, std::span<const ir::TensorView> inputs, const ir::Allocate& allocate,
                   Trace* trace);
  // Once a stage's symbols are bound, gives it its memory and binds its kernels.
  void settle(size_t stage, std::span<const ir::TensorView> inputs, const ir::Allocate& allocate);
  void take_outputs(std::span<const ir::TensorView> given, std::span<ir::TensorView> wanted) const;
  void check_overlaps(std::span<const ir::TensorView> inputs);
  void note_addresses(std::span<const ir::TensorView> tensors, size_t first);
  void lay_out_arena(size_t stage);
  void bind_operands(const std::vector<ValueId>& ids, std::span<ir::TensorView> views) const;

  std::shared_ptr<const Plan> plan_;
  std::shared_ptr<Queue> queue_;  // With the sessions of its bodies.
  std::vector<LoadedStage> stages_;
  // On the heap, since kernels are bound to it and a session may move.
  std::unique_ptr<ir::RandomState> random_state_ = std::make_unique<ir::RandomState>();

  std::vector<int64_t> symbols_;  // -1 until a run has bound them.
  const Session* running_body_ = nullptr;
  std::vector<ir::Extents> output_shapes_;
  std::vector<ir::TensorView> outputs_;
  std::vector<std::byte*> caller_addresses_;  // The inputs', then the outputs'.
  std::vector<std::byte*> slot_addresses_;
  // What `bind` was given, if the stages have to be bound as they come.
  std::vector<ir::TensorView> given_inputs_;
  std::vector<ir::TensorView> given_outputs_;

  // Binding is skipped for as long as the shapes and the addresses stay the same. These flags hold until
  // every stage has been bound, so that a failure leaves nothing half bound.
  std::vector<int64_t> bound_symbols_;
  bool has_new_shapes_ = true;
  bool has_new_addresses_ = true;

  std::vector<std::optional<size_t>> replaced_inputs_;  // For each output.
  std::vector<Region> regions_;  // Kept, so that checking for overlaps allocates nothing.
  std::vector<size_t> updated_inputs_;
  bool writes_inputs_ = false;
};

}  // namespace tilefuse::runtime
