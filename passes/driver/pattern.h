// Patterns over the graph, written as the arithmetic that they match:
//
//   const Pattern x = any();
//   const Pattern silu = x * sigmoid(x);
//
// A pattern that occurs twice must match the same value twice. Commutative functions match either way.
#pragma once

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "ir/graph/graph.h"

namespace tilefuse::passes {

class Pattern {
 public:
  using Test = std::function<bool(const ir::Value&)>;

  struct Form {
    std::optional<ir::OpKind> producer;
    Test test;
    std::vector<Pattern> operands;      // For the leading inputs of the value's producer.
    std::vector<Pattern> alternatives;  // If there are any, one of them must match.
    bool is_commutative = false;
  };

  explicit Pattern(Form form) : form_(std::make_shared<const Form>(std::move(form))) {}
  // A constant of one element, equal to `number` as far as its type and an exporter's rounding allow.
  Pattern(double number);  // NOLINT(google-explicit-constructor)

  const Form& form() const { return *form_; }
  // False if it matches the result of no op of this kind.
  bool may_end_in(ir::OpKind kind) const;

 private:
  std::shared_ptr<const Form> form_;
};

// The value that each part of a pattern matched.
class Captures {
 public:
  // Empty if `pattern` does not match at `value`.
  static Captures match(const Pattern& pattern, ir::Value* value);

  explicit operator bool() const { return !bindings_.empty(); }
  // Null for a part that lies in an alternative which was not taken.
  ir::Value* operator[](const Pattern& part) const;
  // The nodes that the pattern spells out, each after its inputs. The root is the last.
  std::vector<ir::Node*> nodes() const;

 private:
  using Continuation = std::function<bool()>;

  void collect_nodes(const ir::Value* value, std::vector<ir::Node*>& ordered) const;
  bool bind(const Pattern& pattern, ir::Value* value, const Continuation& rest);
  bool bind_operands(std::span<const Pattern> patterns, std::span<ir::Value* const> values,
                     const Continuation& rest);

  std::vector<std::pair<const Pattern::Form*, ir::Value*>> bindings_;
};

Pattern any();
Pattern any_scalar();
// Exactly `number`, where a rounded one would change the meaning.
Pattern exactly(double number);
// The first alternative that lets the whole pattern match.
Pattern one_of(std::vector<Pattern> alternatives);
// `pattern`, where the value also passes `test`.
Pattern such_that(Pattern pattern, Pattern::Test test);

// The result of a T, for which `test` holds, with these leading inputs.
template <class T>
Pattern op(std::vector<Pattern> operands, std::function<bool(const T&, const ir::Node&)> test = {}) {
  Pattern::Form form{.producer = ir::kKindOf<T>};
  if (test)
    form.test = [test = std::move(test)](const ir::Value& value) {
      return test(*value.producer_as<T>(), *value.producer());
    };
  form.operands = std::move(operands);
  return Pattern(std::move(form));
}

Pattern call(ir::Function function, std::vector<Pattern> operands);

inline Pattern operator+(const Pattern& a, const Pattern& b) { return call(ir::Function::kAdd, {a, b}); }
inline Pattern operator-(const Pattern& a, const Pattern& b) { return call(ir::Function::kSub, {a, b}); }
inline Pattern operator*(const Pattern& a, const Pattern& b) { return call(ir::Function::kMul, {a, b}); }
inline Pattern operator/(const Pattern& a, const Pattern& b) { return call(ir::Function::kDiv, {a, b}); }
inline Pattern operator<(const Pattern& a, const Pattern& b) { return call(ir::Function::kLess, {a, b}); }
inline Pattern operator<=(const Pattern& a, const Pattern& b) {
  return call(ir::Function::kLessOrEqual, {a, b});
}
inline Pattern cast(const Pattern& x) { return call(ir::Function::kCast, {x}); }
inline Pattern erf(const Pattern& x) { return call(ir::Function::kErf, {x}); }
inline Pattern sigmoid(const Pattern& x) { return call(ir::Function::kSigmoid, {x}); }
inline Pattern sqrt(const Pattern& x) { return call(ir::Function::kSqrt, {x}); }
inline Pattern tanh(const Pattern& x) { return call(ir::Function::kTanh, {x}); }
inline Pattern select(const Pattern& condition, const Pattern& a, const Pattern& b) {
  return call(ir::Function::kSelect, {condition, a, b});
}

}  // namespace tilefuse::passes
