#include "passes/paging/element.h"

#include <bit>
#include <cmath>

#include "support/error.h"

namespace tilefuse::passes {
namespace {

using ir::Function;
using ir::Integer;
using ir::Scalar;

Affine truncated_div(Cells& cells, const Affine& a, Integer b) {
  return cells.at_most(0, a) == (b > 0) ? cells.floor_div(a, b) : -cells.floor_div(-a, b);
}

// The functions that are piecewise affine on integers alone. On floats they could give a fraction.
std::optional<Affine> apply_to_integers(Cells& cells, Function function, const Affine& a, const Affine& b) {
  using enum Function;
  if (function != kDiv && function != kMod && function != kRemainder) return std::nullopt;
  const Integer divisor = cells.pin(b);
  if (divisor == 0) return std::nullopt;
  const Affine quotient = function == kMod ? cells.floor_div(a, divisor) : truncated_div(cells, a, divisor);
  return function == kDiv ? quotient : a - quotient * divisor;
}

std::optional<Affine> apply_to_whole_numbers(Cells& cells, Function function, const Affine& a,
                                             const Affine& b, ElementType type) {
  switch (function) {
    using enum Function;
    case kCast: return type == ElementType::kBool ? Affine(!cells.equal(a, 0)) : a;
    case kAdd: return a + b;
    case kSub: return a - b;
    case kMin: return cells.at_most(a, b) ? a : b;
    case kMax: return cells.at_most(a, b) ? b : a;
    case kAbs: return cells.at_most(0, a) ? a : -a;
    case kSign: return cells.at_most(1, a) ? 1 : cells.at_most(0, a) ? 0 : -1;
    case kFloor:
    case kCeil:
    case kRound: return a;
    case kEqual: return cells.equal(a, b);
    case kLess: return !cells.at_most(b, a);
    case kLessOrEqual: return cells.at_most(a, b);
    case kNeg: return -a;
    case kMul: return cells.multiply(a, b);
    default: return is_float(type) ? std::nullopt : apply_to_integers(cells, function, a, b);
  }
}

// To a whole number, x < 2.5 is x < 3, and x <= 2.5 is x <= 2.
std::optional<Affine> whole_operand(Cells& cells, Function function, const Element& operand, bool is_left) {
  if (operand.whole() || operand.is_term() ||
      (function != Function::kLess && function != Function::kLessOrEqual))
    return operand.whole();
  const double bound = std::clamp(operand.pin(cells).as_real(), -0x1p60, 0x1p60);
  if (std::isnan(bound)) return std::nullopt;
  return static_cast<Integer>(is_left == (function == Function::kLess) ? std::floor(bound)
                                                                       : std::ceil(bound));
}

Scalar apply_to_scalars(Function function, const ir::Arguments& arguments) {
  try {
    return ir::apply(function, arguments);
  } catch (const Error& error) {
    throw StepFails(error.what());
  }
}

}  // namespace

std::pair<Integer, Integer> Element::exact_range(ElementType type) {
  const auto digits = [](int count) { return std::pair(-(Integer{1} << count), Integer{1} << count); };
  switch (type) {
    using enum ElementType;
    case kBool: return {1, 0};  // Always pinned.
    case kBfloat16: return digits(8);
    case kFloat16: return digits(11);
    case kFloat32: return digits(24);
    case kFloat64: return digits(53);
    default:
      if (is_float(type)) return {1, 0};
      return {ir::lowest_of(type).as_integer(), ir::largest_of(type).as_integer()};
  }
}

Element Element::of(Cells& cells, ElementType type, const Affine& number) {
  const auto [least, most] = exact_range(type);
  if (number.constant() || !cells.at_most(least, number) || !cells.at_most(number, most))
    return {type, Scalar::integer(cells.pin(number))};
  Element element(type, {});
  element.formula_ = number;
  return element;
}

struct Element::Term {
  Function function;
  std::vector<Element> operands;
  std::optional<ir::TensorView> table = std::nullopt;

  bool has_form_of(const Term& other) const {
    const auto place = [](const ir::TensorView& view) {
      return std::tuple(view.data, view.shape[0], view.strides[0]);
    };
    return function == other.function && table.transform(place) == other.table.transform(place);
  }
};

Element Element::term(ElementType type, Function function, std::vector<Element> operands) {
  Element element(type, {});
  element.term_ = std::make_shared<const Term>(function, std::move(operands));
  return element;
}

Element Element::entry(const ir::TensorView& table, const Element& index) {
  Element element(table.type, {});
  element.term_ = std::make_shared<const Term>(Function::kCast, std::vector{index}, table);
  return element;
}

Affine Element::number() const {
  if (term_) throw Unproved("an index or a count in it is irregular");
  return formula_.value_or(scalar_.as_integer());
}

Scalar Element::at(const std::function<Integer(const Affine&)>& value_of) const {
  if (!term_) return formula_ ? Scalar::integer(value_of(*formula_)).cast(type_) : scalar_;
  ir::Arguments arguments;
  std::ranges::transform(term_->operands, arguments.begin(),
                         [&](const Element& operand) { return operand.at(value_of); });
  if (!term_->table) return apply_to_scalars(term_->function, arguments).cast(type_);
  const Integer index = arguments[0].as_integer();
  const int64_t length = term_->table->shape[0];
  if (index < -length || index >= length) throw StepFails("an index is out of range");
  return term_->table->get({static_cast<int64_t>(index < 0 ? index + length : index)});
}

Range Element::range(const Cells& cells) const {
  if (formula_) {
    const auto [low, high] = cells.bounds_of(*formula_);
    return {static_cast<double>(low), static_cast<double>(high)};
  }
  if (!term_) return {scalar_.as_real(), scalar_.as_real()};
  if (!term_->table)
    return range_of(term_->function, type_,
                    term_->operands[term_->function == Function::kSelect ? 1 : 0].range(cells),
                    term_->operands.back().range(cells));
  Range all{INFINITY, -INFINITY};
  for (int64_t index = 0; index < term_->table->shape[0]; ++index) {
    const double value = term_->table->get({index}).as_real();
    all = all.joined({value, value});
  }
  return all;
}

std::optional<Affine> Element::whole() const {
  if (term_) return std::nullopt;
  if (formula_ || !scalar_.is_real()) return number();
  const double value = scalar_.as_real();
  const bool is_whole =
      std::abs(value) <= 0x1p53 && value == std::floor(value) && (value != 0 || !std::signbit(value));
  return is_whole ? std::optional(number()) : std::nullopt;
}

Scalar Element::pin(Cells& cells) const {
  return at([&](const Affine& formula) { return cells.pin(formula); });
}

bool Element::is_same(Cells& cells, const Element& other) const {
  if (term_ || other.term_) {
    const auto are_same = [&](const Element& a, const Element& b) { return a.is_same(cells, b); };
    const bool is_same_term = term_ && other.term_ && type_ == other.type_ &&
                              term_->has_form_of(*other.term_) &&
                              std::ranges::equal(term_->operands, other.term_->operands, are_same);
    return is_same_term || are_same({type_, pin(cells)}, {other.type_, other.pin(cells)});
  }
  const std::optional<Affine> a = whole();
  const std::optional<Affine> b = other.whole();
  if (a || b) return a && b && cells.equal(*a, *b);
  return std::bit_cast<uint64_t>(scalar_.as_real()) == std::bit_cast<uint64_t>(other.scalar_.as_real());
}

Element apply(Cells& cells, Function function, std::span<const Element> operands, ElementType type,
              Irregular irregular) {
  if (std::ranges::any_of(operands, &Element::varies)) {
    const std::optional<Affine> a = whole_operand(cells, function, operands.front(), /*is_left=*/true);
    const std::optional<Affine> b = whole_operand(cells, function, operands.back(), /*is_left=*/false);
    if (const auto exact = a && b ? apply_to_whole_numbers(cells, function, *a, *b, type) : std::nullopt) {
      // A formula cannot say that a zero is negative.
      const bool may_be_negative_zero =
          is_float(type) && (function == Function::kNeg || function == Function::kMul);
      if (!may_be_negative_zero || !cells.equal(*exact, 0)) return Element::of(cells, type, *exact);
      const auto sign = [&](const Affine& x) { return cells.at_most(0, x) ? 1.0 : -1.0; };
      return {type, Scalar::real(0.0 * sign(*a) * (function == Function::kNeg ? -1 : sign(*b)))};
    }
    if (irregular == Irregular::kKept)
      return Element::term(type, function, {operands.begin(), operands.end()});
  }
  ir::Arguments arguments;
  std::ranges::transform(operands, arguments.begin(),
                         [&](const Element& operand) { return operand.pin(cells); });
  return {type, apply_to_scalars(function, arguments)};
}

const std::optional<Element>& Registers::operator[](ir::Register r) {
  if (!values_[r]) values_[r].emplace(evaluate(all_[r]));
  return *values_[r];
}

std::optional<ir::Register> Registers::branch_of(const ir::Instruction& select) {
  return (*this)[select.arguments[0]].transform(
      [&](const Element& condition) { return select.arguments[condition.number() == 0 ? 2 : 1]; });
}

std::optional<Element> Registers::evaluate(const ir::Instruction& instruction) {
  using Kind = ir::Instruction::Kind;
  if (instruction.kind == Kind::kInput) return input_(instruction.input);
  if (instruction.kind == Kind::kLiteral) return Element(instruction.type, Scalar::real(instruction.literal));
  const bool selects = instruction.function == Function::kSelect;
  if (selects && !(*this)[instruction.arguments[0]].transform(&Element::is_term).value_or(false))
    return branch_of(instruction).and_then([&](ir::Register branch) { return (*this)[branch]; });
  std::vector<Element> operands;
  for (const ir::Register r : instruction.operands()) {
    const std::optional<Element>& operand = (*this)[r];
    if (!operand) return std::nullopt;
    operands.push_back(*operand);
  }
  return selects ? Element::term(instruction.type, Function::kSelect, operands)
                 : apply(cells_, instruction.function, operands, instruction.type, irregular_);
}

}  // namespace tilefuse::passes
