#include "passes/driver/pattern.h"

#include <algorithm>
#include <cmath>

#include "ir/ops/elementwise.h"

namespace tilefuse::passes {
namespace {

bool is_near(const ir::Value& value, double number) {
  const std::optional<double> actual = value.scalar();
  if (!actual || !is_float(value.element())) return actual == number;
  // Models write sqrt(2 / pi) as 0.79788456, and so on: a float32 step or two from the true value.
  const double tolerance = value.element() == ElementType::kFloat64 ? 0 : 2.5e-7;
  const double expected = ir::Scalar::real(number).cast(value.element()).as_real();
  return std::abs(*actual - expected) <= tolerance * std::abs(expected);
}

}  // namespace

Pattern::Pattern(double number)
    : Pattern(Form{.test = [=](const ir::Value& value) { return is_near(value, number); }}) {}

bool Pattern::may_end_in(ir::OpKind kind) const {
  return form_->producer.value_or(kind) == kind &&
         (form_->alternatives.empty() ||
          std::ranges::any_of(form_->alternatives, [&](const Pattern& one) { return one.may_end_in(kind); }));
}

Captures Captures::match(const Pattern& pattern, ir::Value* value) {
  Captures captures;
  captures.bind(pattern, value, [] { return true; });
  return captures;
}

ir::Value* Captures::operator[](const Pattern& part) const {
  const auto found =
      std::ranges::find_if(bindings_, [&](const auto& binding) { return binding.first == &part.form(); });
  return found == bindings_.end() ? nullptr : found->second;
}

std::vector<ir::Node*> Captures::nodes() const {
  std::vector<ir::Node*> ordered;
  const ir::Value* root = bindings_.front().second;
  collect_nodes(root, ordered);
  if (ordered.empty()) ordered.push_back(root->producer());  // The pattern names none of its operands.
  return ordered;
}

void Captures::collect_nodes(const ir::Value* value, std::vector<ir::Node*>& ordered) const {
  const bool spelled_out = std::ranges::any_of(bindings_, [&](const auto& binding) {
    return binding.second == value && !binding.first->operands.empty();
  });
  if (!spelled_out || std::ranges::contains(ordered, value->producer())) return;
  for (const ir::Value* input : value->producer()->inputs()) collect_nodes(input, ordered);
  ordered.push_back(value->producer());
}

// `rest` matches whatever remains of the whole pattern, so a choice made here can be taken back.
bool Captures::bind(const Pattern& pattern, ir::Value* value, const Continuation& rest) {
  if (const ir::Value* earlier = (*this)[pattern]) return earlier == value && rest();
  const Pattern::Form& form = pattern.form();
  if (form.producer && (!value->producer() || value->producer()->op().kind() != form.producer)) return false;
  if (form.test && !form.test(*value)) return false;

  bindings_.emplace_back(&form, value);
  bool matched = false;
  if (!form.alternatives.empty()) {
    matched =
        std::ranges::any_of(form.alternatives, [&](const Pattern& one) { return bind(one, value, rest); });
  } else if (form.operands.empty()) {
    matched = rest();
  } else {
    const ir::Values& inputs = value->producer()->inputs();
    matched = bind_operands(form.operands, inputs, rest) ||
              (form.is_commutative && bind_operands(form.operands, std::array{inputs[1], inputs[0]}, rest));
  }
  if (!matched) bindings_.pop_back();
  return matched;
}

bool Captures::bind_operands(std::span<const Pattern> patterns, std::span<ir::Value* const> values,
                             const Continuation& rest) {
  if (patterns.empty()) return rest();
  return !values.empty() && bind(patterns.front(), values.front(),
                                 [&] { return bind_operands(patterns.subspan(1), values.subspan(1), rest); });
}

Pattern any() { return Pattern(Pattern::Form{}); }

Pattern any_scalar() {
  return Pattern({.test = [](const ir::Value& value) { return value.scalar().has_value(); }});
}

Pattern exactly(double number) {
  return Pattern({.test = [=](const ir::Value& value) { return value.scalar() == number; }});
}

Pattern one_of(std::vector<Pattern> alternatives) {
  return Pattern({.alternatives = std::move(alternatives)});
}

Pattern such_that(Pattern pattern, Pattern::Test test) {
  return Pattern({.test = std::move(test), .alternatives = {std::move(pattern)}});
}

Pattern call(ir::Function function, std::vector<Pattern> operands) {
  const auto is_call = [=](const ir::Value& value) {
    return value.producer_as<ir::Elementwise>()->function == function;
  };
  return Pattern({.producer = ir::kKindOf<ir::Elementwise>,
                  .test = is_call,
                  .operands = std::move(operands),
                  .is_commutative = ir::is_commutative(function)});
}

}  // namespace tilefuse::passes
