#pragma once

#include <algorithm>
#include <cstddef>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "ir/graph/origins.h"
#include "ir/type.h"

namespace tilefuse::ir {

// A relation between sizes that a node needs, and that only a run can decide.
struct Check {
  enum class Relation { kEqual, kAtMost, kBroadcastable };

  Relation relation;
  Size left;
  Size right;
  std::string complaint;  // Says what is wrong, and where, if the relation does not hold.
  size_t symbol_count = std::max(left.symbol_count(), right.symbol_count());
};

// The checks of a graph or plan. They outlive the nodes that asked for them, so folding or fusing a
// node never makes a model accept shapes that it would have refused.
class Checks {
 public:
  // Of two checks on the same sizes, the first is kept.
  void add(Check check);
  std::span<const Check> all() const { return checks_; }
  // Forgets all but the first `count`.
  void truncate(size_t count);
  // Tests the checks whose symbols all have values, and throws kInvalidArgument for the first that fails. It
  // skips those that need only the first `enforced` symbols, which an earlier call has tested.
  void enforce(Bindings symbols, std::optional<size_t> enforced = std::nullopt) const;

 private:
  std::vector<Check> checks_;
  std::set<std::tuple<Check::Relation, Size, Size>> known_;
};

// What a shape rule works with: the types of the inputs, and ways to demand things of them. A demand
// that can never be met throws; one that depends on the run becomes a Check.
class Inference {
 public:
  Inference(std::span<const Type> inputs, const Origins& origins, Checks& checks)
      : inputs_(inputs), origins_(origins), checks_(checks) {}

  std::span<const Type> inputs() const { return inputs_; }
  // Throws unless there are exactly `count` inputs.
  std::span<const Type> inputs(size_t count) const;
  std::span<const Type> inputs_at_least(size_t count) const;
  const Type& only_input() const { return inputs(1).front(); }
  // For an op that is made of others.
  Inference with_inputs(std::span<const Type> inputs) const { return {inputs, origins_, checks_}; }

  void require_equal(const Size& a, const Size& b, std::string_view complaint);
  void require_at_most(const Size& a, const Size& b, std::string_view complaint);
  Shape broadcast(const Shape& a, const Shape& b);

 private:
  void require(Check::Relation relation, const Size& a, const Size& b, std::string_view complaint);

  std::span<const Type> inputs_;
  const Origins& origins_;
  Checks& checks_;
};

// Throws unless 0 <= axis < rank.
void check_axis(int64_t axis, const Type& type);

}  // namespace tilefuse::ir
