#include "passes/paging/step.h"

#include <ranges>

namespace tilefuse::passes {
namespace {

using ir::Size;
using Kind = Size::Atom::Kind;

// Elements are found by recursion. No exporter's mask is a tenth as deep.
constexpr int kDeepestChain = 400;

Size size_of(const Affine& x) {
  if (x.constant_term() != static_cast<int64_t>(x.constant_term())) throw Unproved("its sizes overflow");
  Size total = static_cast<int64_t>(x.constant_term());
  for (size_t variable = 0; variable < x.depth(); ++variable) {
    if (x.coefficient(variable) != 0)
      total = total + x.coefficient(variable) * Size::symbol(static_cast<int>(variable), "");
  }
  return total;
}

// The polynomial with another in the place of each of its atoms.
Size mapped(const Size& size, const std::function<Size(const Size::Atom&)>& replacement) {
  Size total = size.constant_term();
  for (const Size::Term& term : size.terms()) {
    Size product = term.coefficient;
    for (const auto& factor : term.factors) product = product * replacement(*factor);
    total = total + product;
  }
  return total;
}

bool has_only_symbols(const Size& size) {
  return std::ranges::all_of(size.terms(), [](const Size::Term& term) {
    return std::ranges::all_of(term.factors,
                               [](const auto& factor) { return factor->kind == Kind::kSymbol; });
  });
}

}  // namespace

Size Step::polynomial_of(const Size& size) {
  return mapped(size, [&](const Size::Atom& atom) {
    const auto known = atoms_.find(&atom);
    return known != atoms_.end() ? known->second : atoms_.emplace(&atom, polynomial_of(atom)).first->second;
  });
}

Size Step::polynomial_of(const Size::Atom& atom) {
  if (atom.kind == Kind::kSymbol) {
    return mapped(decoder_.meaning_of(atom.symbol), [&](const Size::Atom& part) {
      if (part.kind == Kind::kSymbol)
        return size_of(part.symbol == Decoder::kPast    ? past_
                       : part.symbol == Decoder::kAdded ? added_
                                                        : source_);
      const int64_t kept = part.operands.front().constant_term();  // Of min(kept, past).
      return size_of(cells_.at_most(past_, kept) ? past_ : kept);
    });
  }
  if (atom.depth > kDeepestChain) throw Unproved("one of its sizes has too long a formula");
  Size result = polynomial_of(atom.operands.front());
  for (const Size& operand : atom.operands | std::views::drop(1)) {
    const Size next = polynomial_of(operand);
    if (atom.kind == Kind::kFloorDiv) {
      const Affine divisor = linearized(next);
      if (cells_.equal(divisor, 0)) throw StepFails("a size is divided by zero");
      const Size quotient = floor_div(result, next);
      result = has_only_symbols(quotient)
                   ? quotient
                   : size_of(cells_.floor_div(linearized(result), cells_.pin(divisor)));
    } else if (atom.kind == Kind::kBroadcast) {
      if (result != next && cells_.equal(linearized(result), 1)) result = next;
    } else if (cells_.at_most(linearized(next - result), 0) == (atom.kind == Kind::kMin)) {
      result = next;
    }
  }
  return result;
}

Affine Step::linearized(const Size& polynomial) {
  const auto variable = [](const Size::Atom& symbol) { return Affine::variable(symbol.symbol); };
  const bool is_linear = polynomial.terms().empty() || polynomial.terms().front().factors.size() == 1;
  const Size simplest = is_linear ? polynomial : mapped(polynomial, [&](const Size::Atom& symbol) {
    return size_of(cells_.simplified(variable(symbol)));
  });
  Affine total = simplest.constant_term();
  for (const Size::Term& term : simplest.terms()) {
    Affine product = variable(*term.factors.front()) * term.coefficient;
    for (const auto& factor : term.factors | std::views::drop(1))
      product = cells_.multiply(product, variable(*factor));
    total = total + product;
  }
  return total;
}

Affine Step::size(const Size& size) {
  if (size.constant()) return size.constant_term();
  const auto known = sizes_.find(size);
  return known != sizes_.end() ? known->second
                               : sizes_.emplace(size, linearized(polynomial_of(size))).first->second;
}

Index Step::shape(const ir::Value* value) {
  Index sizes;
  for (const Size& axis : value->shape()) sizes.push_back(size(axis));
  return sizes;
}

bool Step::passes(const ir::Check& check) {
  try {
    const Affine excess = size(check.left - check.right);
    if (check.relation == ir::Check::Relation::kAtMost) return cells_.at_most(excess, 0);
    return cells_.equal(excess, 0) ||
           (check.relation == ir::Check::Relation::kBroadcastable &&
            (cells_.equal(size(check.left), 1) || cells_.equal(size(check.right), 1)));
  } catch (const StepFails&) {
    return false;
  }
}

Element Step::element(const ir::Value* value, const Index& index) {
  cells_.spend();
  if (value->constant()) return tables_.look_up(cells_, *value->constant(), index);
  if (!decoder_.is_positional(value)) throw Unproved("it depends on the tokens");
  if (!value->producer())
    return Element::of(cells_, value->element(), decoder_.is_mask(value) ? 1 : past_ + index.back());

  if (const auto known = elements_.find({value, index}); known != elements_.end()) return known->second;
  if (++depth_ > kDeepestChain) throw Unproved("it is the end of too long a chain of nodes");
  const Element result = element_of_result(*this, *value->producer(), index);
  --depth_;
  return elements_.emplace(std::pair(value, index), result).first->second;
}

Element Step::broadcast_element(const ir::Value* value, const ir::Shape& whole, const Index& index) {
  Index own(index.end() - std::ssize(value->shape()), index.end());
  for (const auto [position, length, full] :
       std::views::zip(own, value->shape(), std::span(whole).last(own.size()))) {
    if (length != full && cells_.equal(size(length), 1)) position = 0;
  }
  return element(value, own);
}

Affine Step::resolve_index(const Element& index, const Affine& length) {
  const Affine position = cells_.at_most(0, index.number()) ? index.number() : index.number() + length;
  if (!cells_.at_most(0, position) || cells_.at_most(length, position))
    throw StepFails("an index is out of range");
  return position;
}

// What is known of a variable holds only within its run.
void Step::sweep(const Affine& first, const Affine& last, const std::function<void(const Affine&)>& body) {
  cells_.sweep(first, last, [&](const Affine& position) {
    auto outside = std::exchange(elements_, {});
    body(position);
    elements_ = std::move(outside);
  });
}

void Step::for_each_index(const Index& shape, const std::function<void(const Index&)>& body,
                          const Index& prefix) {
  if (prefix.size() == shape.size()) return body(prefix);
  sweep(0, shape[prefix.size()] - 1, [&](const Affine& position) {
    Index longer = prefix;
    longer.push_back(cells_.simplified(position));
    for_each_index(shape, body, longer);
  });
}

}  // namespace tilefuse::passes
