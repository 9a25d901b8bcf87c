#include "passes/paging/probe.h"

#include <ranges>

#include "ir/interpreter.h"

namespace tilefuse::passes {
namespace {

std::vector<int64_t> bind(const Decoder& decoder, int64_t past, int64_t added) {
  std::vector<int64_t> symbols = decoder.symbols_for(past, added);
  decoder.graph().signature().checks.enforce(symbols);
  return symbols;
}

}  // namespace

Probe::Probe(const Decoder& decoder, int64_t past, int64_t added)
    : decoder_(decoder), past_(past), added_(added) {
  try {
    symbols_ = bind(decoder, past, added);
  } catch (const Error& error) {
    refuse_paging("it does not take {} tokens after {}: {}", added, past, error.what());
  }
}

int64_t Probe::longest_accepted(const Decoder& decoder, int64_t limit) {
  const auto accepts_one_more = [&](int64_t past) {
    try {
      bind(decoder, past, 1);
      return true;
    } catch (const Error&) {
      return false;
    }
  };
  const auto pasts = std::views::iota(int64_t{0}, limit);
  return static_cast<int64_t>(std::ranges::partition_point(pasts, accepts_one_more) - pasts.begin());
}

ir::Tensor Probe::make_input(const ir::Value* input) const {
  ir::Tensor tensor = ir::Tensor::allocate(input->element(), ir::evaluate(input->shape(), symbols_));
  for (int64_t i = 0; i < tensor.shape[1]; ++i)
    tensor.set({0, i}, ir::Scalar::integer(input == decoder_.mask() ? 1 : past_ + i));
  return tensor;
}

const ir::Tensor& Probe::evaluate(const ir::Value* value) {
  std::vector<const ir::Value*> pending{value};
  while (!pending.empty()) {
    const ir::Value* next = pending.back();
    const ir::Node* node = next->producer();
    if (!node && !known_.contains(next))
      known_[next] = next->constant() ? *next->constant() : make_input(next);
    if (known_.contains(next)) {
      pending.pop_back();
      continue;
    }
    std::vector<ir::TensorView> operands;
    for (const ir::Value* input : node->inputs())
      known_.contains(input) ? operands.push_back(known_[input]) : pending.push_back(input);
    if (operands.size() < node->inputs().size()) continue;
    try {
      for (const auto [output, result] :
           std::views::zip(node->outputs(), ir::evaluate_node(*node, operands, symbols_)))
        known_[output] = result;
    } catch (const Error& error) {
      refuse_paging("{} fails at position {}: {}", ir::describe(node->origins), past_, error.what());
    }
  }
  return known_[value];
}

std::optional<Formula> Probe::formula_of(const ir::Value* value) {
  if (is_float(value->element()) || value->type().count().evaluate(symbols_) != added_) return std::nullopt;
  const ir::Tensor& tensor = evaluate(value);
  const bool follows_position = is_integer(value->element());
  const auto offset_of = [&](int64_t i) {
    return tensor.get(ir::index_at(tensor.shape, i)).as_integer() - (follows_position ? past_ + i : 0);
  };
  for (int64_t i = 1; i < added_; ++i) {
    if (offset_of(i) != offset_of(0)) return std::nullopt;
  }
  return Formula{follows_position, static_cast<int64_t>(offset_of(0))};
}

}  // namespace tilefuse::passes
