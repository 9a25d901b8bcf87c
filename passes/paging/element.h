// Scalar arithmetic on the elements of a tensor, over a whole cell of positions at once.
#pragma once

#include <memory>

#include "ir/program.h"
#include "passes/paging/cells.h"
#include "passes/paging/ranges.h"

namespace tilefuse::passes {

// The model itself fails in this step, so it has no answer that paging could change.
struct StepFails : Unproved {
  using Unproved::Unproved;
};

// What becomes of a result that varies over the cell, and is not affine.
enum class Irregular {
  kPinned,  // The cell is cut down until it is constant.
  kKept,    // It stays a term, which is as far as a bias by position can be followed.
};

// Throughout the cell, one scalar, a whole number that is affine in the cell's variables, or a term over
// such.
class Element {
 public:
  Element(ElementType type, ir::Scalar scalar) : type_(type), scalar_(scalar.cast(type)) {}
  // Wraps or rounds as a cast does.
  static Element of(Cells& cells, ElementType type, const Affine& number);
  // A function of these, which is not evaluated.
  static Element term(ElementType type, ir::Function function, std::vector<Element> operands);
  // The same for a lookup in a vector, which must outlive it.
  static Element entry(const ir::TensorView& table, const Element& index);
  // The type holds every whole number from the first of these to the second.
  static std::pair<ir::Integer, ir::Integer> exact_range(ElementType type);

  ElementType type() const { return type_; }
  bool is_term() const { return term_ != nullptr; }
  bool varies() const { return formula_ || term_; }
  // Nothing for a float that is no whole number, or is -0, and for a term.
  std::optional<Affine> whole() const;
  // The value of an integer. Throws Unproved for a term.
  Affine number() const;
  // At the point where the formulas have these values.
  ir::Scalar at(const std::function<ir::Integer(const Affine&)>& value_of) const;
  Range range(const Cells& cells) const;
  // Cuts the cell down until the value is constant.
  ir::Scalar pin(Cells& cells) const;
  bool is_same(Cells& cells, const Element& other) const;

 private:
  struct Term;

  ElementType type_;
  ir::Scalar scalar_;
  std::optional<Affine> formula_;
  std::shared_ptr<const Term> term_;
};

// As ir::apply, followed by the cast to `type`. It takes no kSelect.
Element apply(Cells& cells, ir::Function function, std::span<const Element> operands, ElementType type,
              Irregular irregular = Irregular::kPinned);

// The registers of a program, each evaluated when it is first needed, so a select follows only one branch.
class Registers {
 public:
  // An input may be unknown, and then so is what depends on it.
  using Input = std::function<std::optional<Element>(int)>;

  Registers(Cells& cells, const ir::Program& program, Input input, Irregular irregular = Irregular::kPinned)
      : cells_(cells),
        irregular_(irregular),
        all_(program.instructions()),
        input_(std::move(input)),
        values_(all_.size()) {}

  const std::optional<Element>& operator[](ir::Register r);
  // The branch that a select takes, if its condition is known.
  std::optional<ir::Register> branch_of(const ir::Instruction& select);

 private:
  std::optional<Element> evaluate(const ir::Instruction& instruction);

  Cells& cells_;
  Irregular irregular_;
  std::span<const ir::Instruction> all_;
  Input input_;
  std::vector<std::optional<std::optional<Element>>> values_;  // Empty until it is evaluated.
};

}  // namespace tilefuse::passes
