#pragma once

#include <map>
#include <string>

#include "runtime/device.h"
#include "runtime/plan.h"

namespace tilefuse::runtime {

// The only way to make a Plan, for the scheduler and the file reader alike. It takes decisions (ops,
// operands, slots) and derives every type, stride and size from them, so a plan that it accepts stays
// inside its buffers wherever it came from. Weights come before steps, and steps before outputs.
class PlanBuilder {
 public:
  // The signature's outputs are left out, and come from add_output.
  PlanBuilder(const Device& device, ir::Signature signature);

  ValueId add_weight(Weight weight);
  // Gives the step's outputs.
  std::vector<ValueId> add_step(Step step);
  void add_output(std::string name, ValueId id);

  Plan finish() &&;

 private:
  ValueId add_value(ir::Type type, Buffer buffer, ir::Layout layout, bool is_on_device = false);
  const Value& value(ValueId id) const;
  void check_intact(ValueId id) const;
  void check_operands(const Step& step) const;
  void check_inlining(const Step& step);
  void check_placement(const Step& step, const ir::Types& results);
  void open_stage(const Step& step, const ir::Types& results);
  ValueId add_view(const Step& step, ir::Type type);
  ValueId add_result(const Destination& destination, ir::Type type, bool is_on_device);

  const Device& device_;
  Plan plan_;
  std::map<Buffer, ValueId> last_written_;
  std::map<Buffer, bool> is_cache_on_device_;
  std::vector<size_t> inlinable_;  // The last steps, if each may be inlined in the next.
};

// Throws kInvalidPlan unless the ranks have the same inputs and outputs, and meet at the same collectives.
void check_shards(const Shards& shards);

}  // namespace tilefuse::runtime
