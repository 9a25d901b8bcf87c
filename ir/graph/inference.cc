#include "ir/graph/inference.h"

#include <fmt/format.h>

#include <algorithm>

#include "support/error.h"
#include "support/text.h"

namespace tilefuse::ir {
namespace {

using Relation = Check::Relation;

// Decides the relation for constants. For other sizes, false means that it is not known.
bool always_holds(Relation relation, const Size& left, const Size& right) {
  if (relation == Relation::kAtMost) {
    return left.constant() && right.constant() ? left.constant() <= right.constant()
                                               : always_at_most(left, right);
  }
  return left == right || (relation == Relation::kBroadcastable && (left == 1 || right == 1));
}

[[noreturn]] void complain(ErrorKind kind, std::string_view complaint, int64_t left, int64_t right) {
  fail(kind, "{} ({} against {})", complaint, left, right);
}

}  // namespace

void Checks::add(Check check) {
  if (known_.emplace(check.relation, check.left, check.right).second) checks_.push_back(std::move(check));
}

void Checks::truncate(size_t count) {
  for (; checks_.size() > count; checks_.pop_back()) {
    known_.erase({checks_.back().relation, checks_.back().left, checks_.back().right});
  }
}

void Checks::enforce(Bindings symbols, std::optional<size_t> enforced) const {
  for (const Check& check : checks_) {
    if (check.symbol_count > symbols.size() || check.symbol_count <= enforced) continue;
    const auto [left, right] = with_context(check.complaint, [&] {
      return std::pair(check.left.evaluate(symbols), check.right.evaluate(symbols));
    });
    if (!always_holds(check.relation, left, right))
      complain(ErrorKind::kInvalidArgument, check.complaint, left, right);
  }
}

std::span<const Type> Inference::inputs(size_t count) const {
  if (inputs_.size() != count)
    fail(ErrorKind::kInvalidModel, "it has {} inputs, not {}", inputs_.size(), count);
  return inputs_;
}

std::span<const Type> Inference::inputs_at_least(size_t count) const {
  return inputs(std::max(count, inputs_.size()));
}

void Inference::require(Relation relation, const Size& a, const Size& b, std::string_view complaint) {
  if (always_holds(relation, a, b)) return;
  if (a.constant() && b.constant()) {
    complain(ErrorKind::kInvalidModel, complaint, a.constant_term(), b.constant_term());
  }
  checks_.add({relation, a, b, fmt::format("{}: {}", describe(origins_), complaint)});
}

void Inference::require_equal(const Size& a, const Size& b, std::string_view complaint) {
  require(Relation::kEqual, a, b, complaint);
}

void Inference::require_at_most(const Size& a, const Size& b, std::string_view complaint) {
  require(Relation::kAtMost, a, b, complaint);
}

Shape Inference::broadcast(const Shape& a, const Shape& b) {
  Shape result(std::max(a.size(), b.size()));
  for (size_t back = 1; back <= result.size(); ++back) {
    const Size x = back <= a.size() ? a[a.size() - back] : 1;
    const Size y = back <= b.size() ? b[b.size() - back] : 1;
    if (!always_holds(Relation::kBroadcastable, x, y)) {
      require(
          Relation::kBroadcastable, x, y,
          fmt::format("the shapes {} and {} cannot be broadcast together", format_shape(a), format_shape(b)));
    }
    Size& size = result[result.size() - back] = ir::broadcast(x, y);
    // Layer after layer of x + f(x) would double the formula each time. Past this, the simpler side rules.
    constexpr int64_t kLongFormula = 100;
    if (size.weight() > kLongFormula && size != x && size != y) {
      const Size& simpler = y.weight() < x.weight() ? y : x;
      require_equal(size, simpler,
                    "broadcasting an axis of size 1 is not supported this deep in a chain of symbolic sizes");
      size = simpler;
    }
  }
  return result;
}

void check_axis(int64_t axis, const Type& type) {
  if (axis < 0 || axis >= std::ssize(type.shape))
    fail(ErrorKind::kInvalidModel, "{} has no axis {}", type, axis);
}

}  // namespace tilefuse::ir
