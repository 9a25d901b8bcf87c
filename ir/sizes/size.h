#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "support/shared_dag.h"

namespace tilefuse::ir {

// The value of each symbol, by its number.
using Bindings = std::span<const int64_t>;

// An integer that may depend on the run: a polynomial over atoms, in normal form.
// Sizes that compare equal are equal in every run; sizes that do not may still be equal in some.
class Size {
 public:
  struct Atom;
  struct Term;
  // Limits that hold in every run. They may be infinite.
  struct Bounds {
    double low;
    double high;
  };

  static constexpr int64_t kHeaviest = int64_t{1} << 32;

  Size(int64_t constant = 0) : constant_(constant) {}  // NOLINT(google-explicit-constructor)
  // An unknown that is at least 0. The name is only for printing.
  static Size symbol(int number, std::string name);
  static Size of(Term term);

  std::optional<int64_t> constant() const { return terms_ ? std::nullopt : std::optional(constant_); }
  std::optional<int> as_symbol() const;
  // One more than the highest symbol in it.
  size_t symbol_count() const;
  Bounds bounds() const;
  // The length of the formula written out, up to kHeaviest.
  int64_t weight() const;
  // How far its atoms nest. It is 0 for a polynomial of symbols.
  int64_t depth() const;
  uint64_t hash() const;
  int64_t evaluate(Bindings symbols) const { return terms_ ? evaluate_terms(symbols) : constant_; }

  // The size is constant_term() plus the sum of terms().
  int64_t constant_term() const { return constant_; }
  std::span<const Term> terms() const;

  friend Size operator+(const Size& a, const Size& b);
  friend Size operator*(const Size& a, const Size& b);
  friend Size operator-(const Size& a) { return a * -1; }
  friend Size operator-(const Size& a, const Size& b) { return a + -b; }
  friend std::strong_ordering operator<=>(const Size& a, const Size& b);
  friend bool operator==(const Size& a, const Size& b) { return (a <=> b) == 0; }

 private:
  friend struct SizeAlgebra;

  int64_t evaluate_terms(Bindings symbols) const;

  int64_t constant_ = 0;
  std::shared_ptr<const std::vector<Term>> terms_;  // Null for a constant.
};

// A factor that polynomial arithmetic cannot look into. A kMin with one operand is what `bracketed` makes.
struct Size::Atom : DagNode<Atom> {
  enum class Kind { kSymbol, kFloorDiv, kMin, kMax, kBroadcast };

  Kind kind;
  int symbol = 0;
  std::string name;
  std::vector<Size> operands;  // Sorted and distinct, except for kFloorDiv.
  Bounds bounds;
  int64_t weight = 1;  // The length of the expression written out.
  int64_t depth = 0;
  size_t symbol_count = 0;
  uint64_t hash = 0;
  uint64_t serial = 0;  // Unlike an address, it is never used again.
};

struct Size::Term {
  int64_t coefficient;
  std::vector<std::shared_ptr<const Atom>> factors;  // Sorted.
};

// In one go, which takes less time than adding them up one by one.
Size sum(std::span<const Size> sizes);
// The same value as a single atom, which a product does not multiply out.
Size bracketed(const Size& size);
Size floor_div(const Size& dividend, const Size& divisor);
Size min(const Size& a, const Size& b);
Size max(const Size& a, const Size& b);
// The size of two axes broadcast together, given that they can be. It is not max: (0, 1) gives 0.
Size broadcast(const Size& a, const Size& b);

// Comparisons, as 1 or 0.
inline Size is_less(const Size& a, const Size& b) { return min(max(b - a, 0), 1); }
inline Size is_equal(const Size& a, const Size& b) { return 1 - is_less(a, b) - is_less(b, a); }

// Whether a <= b in every run. False means that it is not known.
inline bool always_at_most(const Size& a, const Size& b) { return (b - a).bounds().low >= 0; }

// The inner parts of a very long formula are left out.
std::string format_as(const Size& size);

}  // namespace tilefuse::ir
