#include "backend/schedule/slots.h"

#include <algorithm>
#include <array>
#include <map>

#include "ir/ops/control.h"

namespace tilefuse::schedule {
namespace {

// Only good enough to tell large buffers from small ones. It decides how tight the arena is, never
// whether it is right: a run gives each slot the size of its largest value.
double typical_bytes(const ir::Type& type) {
  constexpr double kTypicalSize = 64;
  auto bytes = static_cast<double>(ir::bytes_of(type.element));
  for (const ir::Size& size : type.shape) {
    const ir::Size::Bounds bounds = size.bounds();
    bytes *= std::min(std::max(kTypicalSize, bounds.low), bounds.high);
  }
  return bytes;
}

class SlotPool {
 public:
  // The smallest free slot that is large enough, or else the largest, which then grows.
  uint32_t take(double bytes, bool is_on_device) {
    std::multimap<double, uint32_t>& free = free_[is_on_device];
    if (free.empty()) {
      slots_.push_back({bytes, is_on_device});
      return static_cast<uint32_t>(slots_.size() - 1);
    }
    auto best = free.lower_bound(bytes);
    if (best == free.end()) --best;
    const uint32_t slot = free.extract(best).mapped();
    slots_[slot].capacity = std::max(slots_[slot].capacity, bytes);
    return slot;
  }

  // Among equals the most recently freed goes first, since it is the likeliest to be in the cache.
  void release(uint32_t slot) {
    if (slot < first_of_stage_) return;
    const auto [capacity, is_on_device] = slots_[slot];
    std::multimap<double, uint32_t>& free = free_[is_on_device];
    free.emplace_hint(free.lower_bound(capacity), capacity, slot);
  }

  void start_stage() {
    free_ = {};
    first_of_stage_ = slots_.size();
  }

 private:
  struct Slot {
    double capacity;
    bool is_on_device;
  };

  size_t first_of_stage_ = 0;
  std::vector<Slot> slots_;
  std::array<std::multimap<double, uint32_t>, 2> free_;  // The host's, and the device's.
};

}  // namespace

std::unordered_map<const ir::Value*, uint32_t> assign_slots(const Placement& placement,
                                                            const Offload& offload,
                                                            const NodeSet& inlinable) {
  // With those of the steps that it may inline.
  const auto buffers_of = [&](this const auto& self, const ir::Node* node) -> std::vector<const ir::Value*> {
    std::vector<const ir::Value*> owners;
    for (const ir::Value* input : node->inputs()) {
      if (inlinable.contains(input->producer())) owners = self(input->producer());
    }
    for (const ir::Values* values : {&node->inputs(), &node->outputs()}) {
      for (const ir::Value* value : *values) owners.push_back(placement.owner(value));
    }
    return owners;
  };
  std::unordered_map<const ir::Value*, const ir::Node*> last_user;
  for (const ir::Node* node : placement.order) {
    for (const ir::Value* owner : buffers_of(node)) last_user[owner] = node;
  }

  SlotPool pool;
  std::unordered_map<const ir::Value*, uint32_t> slots;
  for (const ir::Node* node : placement.order) {
    if (ir::is_control(node->op())) pool.start_stage();
    for (const ir::Value* result : node->outputs()) {
      if (placement.owner(result) == result && !placement.output_of.contains(result)) {
        slots[result] = pool.take(typical_bytes(result->type()), offload.lies_on_device(result));
      }
    }
    for (const ir::Value* owner : buffers_of(node)) {
      if (!slots.contains(owner) || last_user[owner] != node) continue;
      pool.release(slots[owner]);
      last_user[owner] = nullptr;
    }
  }
  return slots;
}

}  // namespace tilefuse::schedule
