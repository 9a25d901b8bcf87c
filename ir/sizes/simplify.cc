#include "ir/sizes/simplify.h"

#include <algorithm>

#include "support/error.h"

namespace tilefuse::ir {
namespace {

using Atom = Size::Atom;
using Term = Size::Term;

// A search gives up after so many formulas, and starts on none with more terms.
constexpr int kMostTries = 32;
constexpr size_t kMostTerms = 16;

// The atom that a term is a multiple of, unless it is a symbol or a product.
const Atom* compound_atom(const Term& term) {
  return term.factors.size() == 1 && term.factors[0]->depth > 0 ? term.factors[0].get() : nullptr;
}

// Replaces the outermost atom by what bounds it, which lets its operands cancel against the other terms.
bool is_nonnegative(const Size& size, int& tries) {
  if (size.bounds().low >= 0) return true;
  if (--tries < 0 || size.constant() || size.terms().size() > kMostTerms) return false;
  const Term& term = *std::ranges::max_element(
      size.terms(), {}, [](const Term& one) { return compound_atom(one) ? compound_atom(one)->depth : 0; });
  const Atom* atom = compound_atom(term);
  if (!atom) return false;
  const int64_t times = term.coefficient;
  const Size rest = size - Size::of(term);

  if (atom->kind == Atom::Kind::kFloorDiv) {
    // d * floor(x / d) is from x - (d - 1) to x, and a whole number above -1 is at least 0.
    const int64_t divisor = atom->operands[1].constant().value_or(0);
    const Size multiple = atom->operands[0] - (times > 0 ? divisor - 1 : 0);
    return divisor > 0 && is_nonnegative(rest * divisor + multiple * times + (divisor - 1), tries);
  }
  // The atom is one of its operands. If it is the most favourable of them, any will do.
  const auto holds_for = [&](const Size& operand) { return is_nonnegative(rest + operand * times, tries); };
  return atom->kind == (times > 0 ? Atom::Kind::kMax : Atom::Kind::kMin)
             ? std::ranges::any_of(atom->operands, holds_for)
             : std::ranges::all_of(atom->operands, holds_for);
}

// A min and a max of the same difference add up to a polynomial: min(n, 3) + max(n - 3, 0) is n.
Size without_complements(const Size& size) {
  const auto operands_of = [](const Term& term, Atom::Kind kind) {
    const Atom* atom = compound_atom(term);
    return atom && atom->kind == kind && atom->operands.size() == 2 ? std::span(atom->operands)
                                                                    : std::span<const Size>();
  };
  if (size.terms().size() > kMostTerms) return size;
  for (const Term& low : size.terms()) {
    for (const Term& high : size.terms()) {
      const std::span<const Size> x = operands_of(low, Atom::Kind::kMin);
      const std::span<const Size> y = operands_of(high, Atom::Kind::kMax);
      if (x.empty() || y.empty() || low.coefficient != high.coefficient) continue;
      for (const size_t i : {0, 1}) {
        if (x[0] - x[1] == y[i] - y[1 - i])
          return without_complements(size - Size::of(low) - Size::of(high) + (x[1] + y[i]) * low.coefficient);
      }
    }
  }
  return size;
}

// The operands of a min or a max, with a constant after it moved inside: max(x, y) + 1 gives x + 1 and y + 1.
std::vector<Size> flattened(const Size& size, Atom::Kind kind) {
  const Atom* atom = size.terms().size() == 1 ? compound_atom(size.terms()[0]) : nullptr;
  if (!atom || atom->kind != kind || size.terms()[0].coefficient != 1) return {size};
  std::vector<Size> operands = atom->operands;
  for (Size& operand : operands) operand = operand + size.constant_term();
  return operands;
}

Size extreme_of(Atom::Kind kind, const Size& a, const Size& b) {
  const bool is_max = kind == Atom::Kind::kMax;
  const Size x = without_complements(a);
  const Size y = without_complements(b);
  if (provably_at_most(x, y)) return is_max ? b : a;
  if (provably_at_most(y, x)) return is_max ? a : b;
  std::optional<Size> result;
  for (const Size& side : {x, y}) {
    for (const Size& operand : flattened(side, kind))
      result = !result ? operand : is_max ? max(*result, operand) : min(*result, operand);
  }
  return *result;
}

}  // namespace

bool provably_at_most(const Size& a, const Size& b) {
  try {
    int tries = kMostTries;
    return is_nonnegative(b - a, tries);
  } catch (const Error&) {
    return false;  // A coefficient overflowed.
  }
}

Size simplified_min(const Size& a, const Size& b) { return extreme_of(Atom::Kind::kMin, a, b); }
Size simplified_max(const Size& a, const Size& b) { return extreme_of(Atom::Kind::kMax, a, b); }

Size simplified_floor_div(const Size& dividend, const Size& divisor) {
  const bool is_proper = provably_at_most(0, dividend) && provably_at_most(dividend + 1, divisor);
  return is_proper ? 0 : floor_div(dividend, divisor);
}

}  // namespace tilefuse::ir
