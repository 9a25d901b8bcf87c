// Scalar arithmetic on the elements of a tensor, over a whole cell of positions at once.
#pragma once

#include "ir/program.h"
#include "passes/paging/cells.h"

namespace tilefuse::passes {

// The model itself fails in this step, so it has no answer that paging could change.
struct StepFails : Unproved {
  using Unproved::Unproved;
};

// Throughout the cell, either one scalar, or a whole number that is affine in the cell's variables.
class Element {
 public:
  Element(ElementType type, ir::Scalar scalar) : type_(type), scalar_(scalar.cast(type)) {}
  // Wraps or rounds as a cast does.
  static Element of(Cells& cells, ElementType type, const Affine& number);
  // The type holds every whole number from the first of these to the second.
  static std::pair<ir::Integer, ir::Integer> exact_range(ElementType type);

  ElementType type() const { return type_; }
  bool varies() const { return formula_.has_value(); }
  // Nothing for a float that is no whole number, or is -0.
  std::optional<Affine> whole() const;
  // The value of an integer.
  Affine number() const { return formula_.value_or(scalar_.as_integer()); }
  // Cuts the cell down until the value is constant.
  ir::Scalar pin(Cells& cells) const;
  bool is_same(Cells& cells, const Element& other) const;

 private:
  ElementType type_;
  ir::Scalar scalar_;
  std::optional<Affine> formula_;
};

// As ir::apply, followed by the cast to `type`. It takes no kSelect.
Element apply(Cells& cells, ir::Function function, std::span<const Element> operands, ElementType type);

// The registers of a program, each evaluated when it is first needed, so a select follows only one branch.
class Registers {
 public:
  // An input may be unknown, and then so is what depends on it.
  using Input = std::function<std::optional<Element>(int)>;

  Registers(Cells& cells, const ir::Program& program, Input input)
      : cells_(cells), all_(program.instructions()), input_(std::move(input)), values_(all_.size()) {}

  const std::optional<Element>& operator[](ir::Register r);
  // The branch that a select takes, if its condition is known.
  std::optional<ir::Register> branch_of(const ir::Instruction& select);

 private:
  std::optional<Element> evaluate(const ir::Instruction& instruction);

  Cells& cells_;
  std::span<const ir::Instruction> all_;
  Input input_;
  std::vector<std::optional<std::optional<Element>>> values_;  // Empty until it is evaluated.
};

}  // namespace tilefuse::passes
