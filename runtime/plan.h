#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ir/graph/op.h"
#include "ir/graph/signature.h"
#include "support/memory.h"

namespace tilefuse::runtime {

// A position in Plan::values.
using ValueId = uint32_t;

struct Buffer {
  enum class Kind { kInput, kWeight, kSlot, kOutput };

  Kind kind;
  uint32_t index;

  friend auto operator<=>(const Buffer&, const Buffer&) = default;
};

// A tensor, and where to find it. Views make several values share one buffer.
struct Value {
  ir::Type type;
  Buffer buffer;
  ir::Layout layout;
  bool is_on_device = false;  // If not, it is in the host's memory. A weight is in both.
};

// The layout that every device can read. Others are a device's own.
inline constexpr std::string_view kRowMajor = "row_major";

struct Weight {
  ElementType type;
  ir::Extents shape;  // Before packing.
  std::string layout;
  SharedBytes data;
};

// Where a step puts one of its results: densely, in a slot of the arena or straight in an output.
struct Destination {
  Buffer buffer;
  ir::Axes axis_order;  // From the outermost axis to the innermost.
};

struct Tuning {
  static constexpr int64_t kMaxSplits = 256;
  static constexpr int64_t kMaxTileSize = 1 << 16;
  static constexpr int64_t kMaxTurns = 256;
  static constexpr size_t kMaxInlined = 2;  // In a row.

  // K is summed in this many equal parts, which are then added in order. It decides the result's bits.
  int64_t k_splits = 1;
  // The user's overrides, which never change a result. 0 leaves the choice to the device.
  int64_t tile_rows = 0;
  int64_t tile_columns = 0;
  int64_t tile_depth = 0;
  int64_t turns = 0;  // The chunks in which a product is reduced over the ranks.
  // The user lets a device that has TensorFloat-32 round float32 operands to it.
  bool allows_tf32 = false;
  // A 3 x 3 convolution goes by Winograd's algorithm. It decides the result's bits.
  bool uses_winograd = false;
  // Only the next step reads the result, and may compute it piece by piece instead. So the inputs outlive
  // that step.
  bool is_inlinable = false;
};

struct Plan;

struct Step {
  ir::Op op;
  std::vector<ValueId> inputs;
  std::vector<Destination> destinations;  // None for a view.
  ir::Origins nodes;
  Tuning tuning;
  bool is_on_device = false;     // If not, it runs on the device's host.
  std::vector<ValueId> outputs;  // Filled in by PlanBuilder.
  std::vector<Plan> bodies;      // Of a control op.

  // A view only names part of a buffer another way. Nothing runs for it.
  bool is_view() const { return destinations.empty(); }
};

// A GPU's libraries keep their fastest kernels for operands on such a boundary.
inline constexpr int64_t kDeviceAlignment = 256;

// A buffer in the host's or the device's arena, shared by values with disjoint lifetimes.
struct Slot {
  bool is_on_device;
  std::vector<ir::Size> sizes;  // The distinct ones of those values, in bytes.
};

// Steps whose sizes are all known at once. Each stage but the first starts with the control op that decides
// them. It has slots of its own, since earlier values cannot move, and only the last writes the outputs.
struct Stage {
  size_t first_step = 0;
  size_t first_slot = 0;
  size_t symbol_count = 0;  // Bound by then.
};

// A compiled model, or one rank's shard of it. It never changes once built, so any number of sessions can
// share it.
struct Plan {
  std::string target;
  ir::Signature signature;
  std::vector<Weight> weights;
  std::vector<Value> values;  // Inputs, weights, then the steps' outputs.
  std::vector<Step> steps;    // In the order in which they run.
  std::vector<ValueId> outputs;
  std::vector<Slot> slots;
  std::vector<Stage> stages;
  // Further entry points, such as a decoder's encoder. They share the bytes of equal weights with this plan.
  std::vector<Plan> entries;
  std::string name;  // Of such an entry point.

  // Null if there is none of that name.
  const Plan* entry(std::string_view wanted) const;
  // Where a stage ends.
  Stage after(size_t stage) const {
    return stage + 1 < stages.size() ? stages[stage + 1] : Stage{steps.size(), slots.size()};
  }
  // Whether the shapes of the inputs decide those of the outputs.
  bool has_foreseeable_outputs() const;
  ir::Types types_of(std::span<const ValueId> ids) const;
  // kRowMajor for anything but a packed weight.
  std::string_view layout_of(ValueId id) const;
  // The value of which this is an upload or a download, or else itself.
  ValueId before_transfer(ValueId id) const;
  // The input in whose memory this output may be: the step that replaces it is the last to read it.
  std::optional<size_t> input_replaced_by(size_t output) const;
  // The same for each output.
  std::vector<std::optional<size_t>> replaced_inputs() const;
  // The inputs that a step writes to, as it does to a paged cache.
  std::vector<size_t> updated_inputs() const;
  int64_t slot_bytes(size_t slot, ir::Bindings symbols) const;
};

// What a plan file holds: a plan for each rank, or just one, which any number of ranks can run.
// They have the same inputs and outputs, and share the bytes of equal weights.
using Shards = std::vector<Plan>;
inline constexpr int kMaxShards = 256;

inline const Plan& shard_of(const Shards& shards, size_t rank) {
  return shards[shards.size() > 1 ? rank : 0];
}

// The weights' bytes, each once, in order of first use.
std::vector<std::span<const std::byte>> distinct_weights(std::span<const Plan> plans);

// Whether an op's operands must be dense, as those of control ops, custom ops and transfers must.
bool takes_dense_tensors(const ir::Op& op);

}  // namespace tilefuse::runtime
