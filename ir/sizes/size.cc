#include "ir/sizes/size.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <unordered_map>
#include <utility>

#include "ir/sizes/atoms.h"
#include "support/error.h"
#include "support/hash.h"
#include "support/text.h"

namespace tilefuse::ir {
namespace {

using Atom = Size::Atom;
using Bounds = Size::Bounds;
using Term = Size::Term;
using Factor = SharedAtom;
using Factors = std::vector<Factor>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// A product that would have more factors than this, once multiplied out, is left as it is.
constexpr int64_t kLargestProduct = 20'000;
// Up to this weight, a formula is evaluated and printed as a tree.
constexpr int64_t kLightFormula = 200;

[[noreturn]] void overflow() {
  fail(ErrorKind::kOutOfMemory, "a size, in elements or bytes, overflows 64 bits");
}

int64_t checked_add(int64_t a, int64_t b) {
  if (__builtin_add_overflow(a, b, &a)) overflow();
  return a;
}

int64_t checked_multiply(int64_t a, int64_t b) {
  if (__builtin_mul_overflow(a, b, &a)) overflow();
  return a;
}

int64_t checked_floor_div(int64_t a, int64_t b) {
  if (b == 0) fail(ErrorKind::kInvalidArgument, "a size divides {} by zero", a);
  if (b == -1) return checked_multiply(a, -1);
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

std::strong_ordering compare_atoms(const Factor& a, const Factor& b) {
  if (a == b) return std::strong_ordering::equal;
  // Deep atoms go by their hashes, since the first difference may lie at the very bottom.
  const auto key = [](const Atom& atom) {
    return std::make_tuple(atom.kind, atom.symbol, atom.depth > 4 ? atom.hash : 0, std::cref(atom.operands));
  };
  return key(*a) <=> key(*b);
}

bool atom_less(const Factor& a, const Factor& b) { return compare_atoms(a, b) < 0; }

// Higher degrees first. Multiplication preserves this order, which long division relies on.
std::strong_ordering compare_monomials(const Factors& a, const Factors& b) {
  if (a.size() != b.size()) return b.size() <=> a.size();
  return std::lexicographical_compare_three_way(a.begin(), a.end(), b.begin(), b.end(), compare_atoms);
}

// Includes the constant, last, as a term with no factors.
std::vector<Term> all_terms(const Size& size) {
  std::vector<Term> terms(size.terms().begin(), size.terms().end());
  if (size.constant_term() != 0) terms.push_back({size.constant_term(), {}});
  return terms;
}

Bounds multiply(Bounds a, Bounds b) {
  const auto times = [](double x, double y) { return x == 0 || y == 0 ? 0 : x * y; };
  const auto [low, high] =
      std::minmax({times(a.low, b.low), times(a.low, b.high), times(a.high, b.low), times(a.high, b.high)});
  return {low, high};
}

// Applies an atom's function to two constants.
int64_t combine(Atom::Kind kind, int64_t a, int64_t b) {
  switch (kind) {
    case Atom::Kind::kFloorDiv: return checked_floor_div(a, b);
    case Atom::Kind::kMin: return std::min(a, b);
    case Atom::Kind::kMax: return std::max(a, b);
    default: return a == 1 ? b : a;
  }
}

Bounds combine(Atom::Kind kind, Bounds a, Bounds b) {
  switch (kind) {
    case Atom::Kind::kFloorDiv:
      if (b.low < 0) return {-kInfinity, kInfinity};
      // A divisor of zero ends the run, so it is at least 1.
      b.low = std::max(b.low, 1.0);
      if (a.low >= 0) return {std::floor(a.low / std::max(b.high, 1.0)), std::floor(a.high / b.low)};
      return {std::floor(a.low / b.low), std::max(std::floor(a.high / b.low), 0.0)};
    case Atom::Kind::kMin: return {std::min(a.low, b.low), std::min(a.high, b.high)};
    case Atom::Kind::kMax: return {std::max(a.low, b.low), std::max(a.high, b.high)};
    default: return {std::min(a.low, b.low), std::max(a.high, b.high)};
  }
}

int64_t evaluate_operands(const Atom& atom, Bindings symbols) {
  int64_t value = atom.operands.front().evaluate(symbols);
  for (const Size& operand : std::span(atom.operands).subspan(1)) {
    value = combine(atom.kind, value, operand.evaluate(symbols));
  }
  return value;
}

// The sizes of a deep model share their heavy atoms. So each thread remembers those for as long as it is
// given the same symbols, and a whole plan is evaluated in the time that its last size would take alone.
int64_t evaluate_heavy_atom(const Factor& atom, Bindings symbols) {
  constexpr size_t kMostRemembered = 1 << 22;
  thread_local std::vector<int64_t> known_symbols;
  thread_local std::unordered_map<uint64_t, int64_t> values;
  symbols = symbols.first(atom->symbol_count);
  const auto [stale, fresh] = std::ranges::mismatch(known_symbols, symbols);
  if (fresh != symbols.end()) {
    if (stale != known_symbols.end()) values.clear();
    known_symbols.assign(symbols.begin(), symbols.end());
  }
  if (const auto known = values.find(atom->serial); known != values.end()) return known->second;
  if (values.size() > kMostRemembered) values.clear();
  visit_atoms(
      Size::of({1, {atom}}),
      [](const Atom& inner) { return inner.weight <= kLightFormula || values.contains(inner.serial); },
      [&](const Atom& inner) { values.emplace(inner.serial, evaluate_operands(inner, symbols)); });
  return values.at(atom->serial);
}

int64_t evaluate_atom(const Factor& atom, Bindings symbols) {
  if (atom->kind == Atom::Kind::kSymbol) return symbols[atom->symbol];
  return atom->weight <= kLightFormula ? evaluate_operands(*atom, symbols)
                                       : evaluate_heavy_atom(atom, symbols);
}

// The atom that `size` consists of, if it is of the given kind.
const Atom* sole_atom(const Size& size, Atom::Kind kind) {
  if (size.constant_term() != 0 || size.terms().size() != 1) return nullptr;
  const Term& term = size.terms().front();
  const bool bare = term.coefficient == 1 && term.factors.size() == 1 && term.factors.front()->kind == kind;
  return bare ? term.factors.front().get() : nullptr;
}

}  // namespace

// The two constructors that establish the normal form.
struct SizeAlgebra {
  static Size sum(std::vector<Term> terms) {
    std::ranges::sort(
        terms, [](const Term& a, const Term& b) { return compare_monomials(a.factors, b.factors) < 0; });
    Size result;
    std::vector<Term> merged;
    for (Term& term : terms) {
      if (term.factors.empty()) {
        result.constant_ = checked_add(result.constant_, term.coefficient);
      } else if (!merged.empty() && compare_monomials(merged.back().factors, term.factors) == 0) {
        merged.back().coefficient = checked_add(merged.back().coefficient, term.coefficient);
      } else {
        merged.push_back(std::move(term));
      }
    }
    std::erase_if(merged, [](const Term& term) { return term.coefficient == 0; });
    if (!merged.empty()) result.terms_ = std::make_shared<const std::vector<Term>>(std::move(merged));
    return result;
  }

  static Size atom(Atom::Kind kind, std::vector<Size> operands) {
    Atom atom{.kind = kind, .operands = std::move(operands)};
    atom.bounds = atom.operands.front().bounds();
    for (const Size& operand : std::span(atom.operands).subspan(1)) {
      atom.bounds = combine(kind, atom.bounds, operand.bounds());
    }
    return sum({{1, {intern(std::move(atom))}}});
  }
};

namespace {

// Builds min, max or broadcast over a flat, sorted set, less each operand that another makes redundant.
template <class Absorbs>
Size lattice_operation(Atom::Kind kind, const Size& a, const Size& b, const Absorbs& absorbs) {
  if (a.constant() && b.constant()) return combine(kind, a.constant_term(), b.constant_term());
  std::vector<Size> kept;
  for (const Size* side : {&a, &b}) {
    const Atom* nested = sole_atom(*side, kind);
    for (const Size& operand : nested ? std::span(nested->operands) : std::span(side, 1)) {
      if (std::ranges::any_of(kept, [&](const Size& other) { return absorbs(other, operand); })) continue;
      std::erase_if(kept, [&](const Size& other) { return absorbs(operand, other); });
      kept.push_back(operand);
    }
  }
  std::ranges::sort(kept);
  return kept.size() == 1 ? kept.front() : SizeAlgebra::atom(kind, std::move(kept));
}

// Whether `size` is min(whole, c) for some c above 1, and so is 1 exactly when `whole` is.
bool is_capped(const Size& size, const Size& whole) {
  const Atom* atom = sole_atom(size, Atom::Kind::kMin);
  return atom &&
         std::ranges::all_of(
             atom->operands,
             [&](const Size& operand) { return operand == whole || operand.bounds().low > 1; }) &&
         std::ranges::contains(atom->operands, whole);
}

// Long division, for as long as the divisor's leading term divides the dividend's.
std::optional<Size> divide_exactly(Size dividend, const Size& divisor) {
  const Term lead = all_terms(divisor).front();
  Size quotient;
  for (int64_t work = 0; dividend != 0; work += std::ssize(dividend.terms())) {
    if (work > kLargestProduct * 1000) return std::nullopt;
    const Term head = all_terms(dividend).front();
    Term step{checked_floor_div(head.coefficient, lead.coefficient), {}};
    if (checked_multiply(step.coefficient, lead.coefficient) != head.coefficient ||
        !std::ranges::includes(head.factors, lead.factors, atom_less)) {
      return std::nullopt;
    }
    std::ranges::set_difference(head.factors, lead.factors, std::back_inserter(step.factors), atom_less);
    const Size part = SizeAlgebra::sum({step});
    quotient = quotient + part;
    dividend = dividend - part * divisor;
  }
  return quotient;
}

std::string format_atom(const Atom& atom) {
  constexpr std::array kNames{"", "floordiv", "min", "max", "broadcast"};
  if (atom.kind == Atom::Kind::kSymbol) return printable(atom.name);
  const std::string_view name = atom.operands.size() == 1 ? "" : kNames[static_cast<size_t>(atom.kind)];
  if (atom.weight > kLightFormula) return fmt::format("{}(...)", name);
  return fmt::format("{}({})", name, fmt::join(atom.operands, ", "));
}

}  // namespace

Size Size::symbol(int number, std::string name) {
  Atom atom{.kind = Atom::Kind::kSymbol,
            .symbol = number,
            .name = std::move(name),
            .bounds = {0, kInfinity},
            .symbol_count = static_cast<size_t>(number) + 1};
  return SizeAlgebra::sum({{1, {intern(std::move(atom))}}});
}

Size Size::of(Term term) { return SizeAlgebra::sum({std::move(term)}); }

std::optional<int> Size::as_symbol() const {
  const Atom* atom = sole_atom(*this, Atom::Kind::kSymbol);
  return atom ? std::optional(atom->symbol) : std::nullopt;
}

std::span<const Term> Size::terms() const { return terms_ ? std::span(*terms_) : std::span<const Term>(); }

size_t Size::symbol_count() const {
  size_t count = 0;
  for (const Term& term : terms()) {
    for (const Factor& factor : term.factors) count = std::max(count, factor->symbol_count);
  }
  return count;
}

int64_t Size::weight() const {
  int64_t total = 1;
  for (const Term& term : terms()) {
    for (const Factor& factor : term.factors) total = std::min(total + factor->weight, kHeaviest);
  }
  return total;
}

int64_t Size::depth() const {
  int64_t deepest = 0;
  for (const Term& term : terms()) {
    for (const Factor& factor : term.factors) deepest = std::max(deepest, factor->depth);
  }
  return deepest;
}

uint64_t Size::hash() const {
  uint64_t hash = constant_;
  for (const Term& term : terms()) {
    hash = hash_combine(hash, term.coefficient);
    for (const Factor& factor : term.factors) hash = hash_combine(hash, factor->hash);
  }
  return hash;
}

Bounds Size::bounds() const {
  const auto exactly = [](int64_t value) {
    return Bounds{static_cast<double>(value), static_cast<double>(value)};
  };
  Bounds total = exactly(constant_);
  for (const Term& term : terms()) {
    Bounds product = exactly(term.coefficient);
    for (const Factor& factor : term.factors) product = multiply(product, factor->bounds);
    total = {total.low + product.low, total.high + product.high};
  }
  return total;
}

int64_t Size::evaluate_terms(Bindings symbols) const {
  int64_t total = constant_;
  for (const Term& term : *terms_) {
    int64_t product = term.coefficient;
    for (const Factor& factor : term.factors)
      product = checked_multiply(product, evaluate_atom(factor, symbols));
    total = checked_add(total, product);
  }
  return total;
}

Size operator+(const Size& a, const Size& b) {
  if (!a.terms_ || !b.terms_) {
    Size result = a.terms_ ? a : b;
    result.constant_ = checked_add(a.constant_, b.constant_);
    return result;
  }
  std::vector<Term> terms = all_terms(a);
  std::ranges::move(all_terms(b), std::back_inserter(terms));
  return SizeAlgebra::sum(std::move(terms));
}

Size operator*(const Size& a, const Size& b) {
  if (!a.terms_ && !b.terms_) return checked_multiply(a.constant_, b.constant_);
  if (a == 1 || b == 1) return a == 1 ? b : a;
  const auto factor_count = [](const Size& size) {
    int64_t count = 0;
    for (const Term& term : size.terms()) count += std::ssize(term.factors);
    return count;
  };
  if (a.terms_ && b.terms_ &&
      factor_count(a) * std::ssize(b.terms()) + factor_count(b) * std::ssize(a.terms()) > kLargestProduct)
    return bracketed(a) * bracketed(b);
  std::vector<Term> terms;
  const std::vector<Term> right_terms = all_terms(b);
  for (const Term& left : all_terms(a)) {
    for (const Term& right : right_terms) {
      Term& product = terms.emplace_back(checked_multiply(left.coefficient, right.coefficient));
      std::ranges::merge(left.factors, right.factors, std::back_inserter(product.factors), atom_less);
    }
  }
  return SizeAlgebra::sum(std::move(terms));
}

std::strong_ordering operator<=>(const Size& a, const Size& b) {
  if (a.terms_ != b.terms_) {
    const auto compare_terms = [](const Term& x, const Term& y) {
      const auto order = compare_monomials(x.factors, y.factors);
      return order != 0 ? order : x.coefficient <=> y.coefficient;
    };
    const auto order = std::lexicographical_compare_three_way(
        a.terms().begin(), a.terms().end(), b.terms().begin(), b.terms().end(), compare_terms);
    if (order != 0) return order;
  }
  return a.constant_ <=> b.constant_;
}

Size sum(std::span<const Size> sizes) {
  std::vector<Term> terms;
  for (const Size& size : sizes) std::ranges::move(all_terms(size), std::back_inserter(terms));
  return SizeAlgebra::sum(std::move(terms));
}

Size bracketed(const Size& size) {
  return size.constant() ? size : SizeAlgebra::atom(Atom::Kind::kMin, {size});
}

Size floor_div(const Size& dividend, const Size& divisor) {
  if (!divisor.constant()) {
    const std::optional<Size> quotient = divide_exactly(dividend, divisor);
    return quotient ? *quotient : SizeAlgebra::atom(Atom::Kind::kFloorDiv, {dividend, divisor});
  }
  // floor((d*q + r) / d) = q + floor(r / d), with each coefficient of r in [0, d).
  const int64_t d = divisor.constant_term();
  if (d < 0) return floor_div(-dividend, -divisor);
  if (d == 0) fail(ErrorKind::kInvalidModel, "a size divides {} by zero", dividend);
  std::vector<Term> whole = all_terms(dividend);
  for (Term& term : whole) term.coefficient = checked_floor_div(term.coefficient, d);
  const Size quotient = SizeAlgebra::sum(std::move(whole));
  const Size rest = dividend - quotient * d;
  return rest.constant() ? quotient : quotient + SizeAlgebra::atom(Atom::Kind::kFloorDiv, {rest, d});
}

Size min(const Size& a, const Size& b) {
  if (always_at_most(a, b) || always_at_most(b, a)) return always_at_most(a, b) ? a : b;
  return lattice_operation(Atom::Kind::kMin, a, b, always_at_most);
}

Size max(const Size& a, const Size& b) {
  if (always_at_most(a, b) || always_at_most(b, a)) return always_at_most(a, b) ? b : a;
  return lattice_operation(Atom::Kind::kMax, a, b,
                           [](const Size& x, const Size& y) { return always_at_most(y, x); });
}

Size broadcast(const Size& a, const Size& b) {
  return lattice_operation(Atom::Kind::kBroadcast, a, b, [](const Size& x, const Size& y) {
    // The last case is a position table sliced to the sequence's length.
    return x == y || y == 1 || (x.constant() && x != 1) || is_capped(y, x);
  });
}

std::string format_as(const Size& size) {
  if (size.constant()) return fmt::to_string(size.constant_term());
  std::string text;
  for (const Term& term : all_terms(size)) {
    const bool negative = term.coefficient < 0;
    const uint64_t magnitude = negative ? -static_cast<uint64_t>(term.coefficient) : term.coefficient;
    std::vector<std::string> parts;
    if (magnitude != 1 || term.factors.empty()) parts.push_back(fmt::to_string(magnitude));
    for (const Factor& factor : term.factors) parts.push_back(format_atom(*factor));
    if (!text.empty()) text += negative ? " - " : " + ";
    text += fmt::format("{}{}", text.empty() && negative ? "-" : "", fmt::join(parts, "*"));
  }
  return text;
}

}  // namespace tilefuse::ir
