// PyTorch's exporter writes a mixture either as a loop, unrolled, in which each expert finds its own tokens,
// or as the product of every token with every expert, nearly all of which is then multiplied by 0.
#include <array>

#include "ir/graph/folding.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/generators.h"
#include "ir/ops/indexing.h"
#include "ir/ops/matmul.h"
#include "ir/ops/reductions.h"
#include "ir/ops/selection.h"
#include "ir/ops/views.h"
#include "passes/experts/routing.h"
#include "passes/passes.h"

namespace tilefuse::passes {
namespace {

using ir::Value;
using ir::Values;
using enum ir::Function;

template <class Op>
Pattern just(const Op& wanted, std::vector<Pattern> operands) {
  return op<Op>(std::move(operands),
                [wanted](const Op&, const ir::Node& node) { return node.op() == wanted; });
}

Pattern reshaped(const Pattern& x) { return op<ir::Reshape>({x}); }
Pattern maybe_broadcast(const Pattern& x) { return one_of({op<ir::Broadcast>({x}), x}); }
Pattern zeros() { return op<ir::Broadcast>({exactly(0)}); }
// No token has one expert twice.
Pattern top_choices() {
  return such_that(op<ir::TopPositions>({}), [](const Value& value) { return value.rank() == 2; });
}

bool counts_from_zero(const Value& value) {
  const ir::Tensor* numbers = value.constant();
  if (!numbers || value.rank() != 1) return false;
  for (int64_t i = 0; i < numbers->count(); ++i) {
    if (numbers->get({i}).as_integer() != i) return false;
  }
  return true;
}

// One expert's turn: `slot, token = where(one_hot(choices).T[expert])`, and then
// `index_add(token, f(x[token]) * shares[token, slot])`.
struct Turn {
  Pattern choices = top_choices();
  Pattern column = reshaped(one_of({select(choices < exactly(0), any(), choices), choices}));
  Pattern experts = such_that(any(), counts_from_zero);
  Pattern one_hot =
      just(ir::Transpose{{2, 1, 0}}, {select(call(kEqual, {column, experts}), exactly(1), exactly(0))});
  Pattern expert = any_scalar();
  Pattern hits = op<ir::TruePositions>({reshaped(cast(just(ir::Gather{0}, {one_hot, expert})))});
  Pattern strides = any();
  Pattern sizes = any();
  Pattern places = just(ir::Transpose{{1, 0}}, {call(kMod, {hits / strides, sizes})});
  Pattern token = just(ir::Slice{1, 1, 1}, {places});
  Pattern tokens = reshaped(token);
  Pattern routes = any_scalar();
  Pattern shares = any();
  Pattern share = just(ir::Gather{0}, {shares, reshaped(just(ir::Slice{1, 0, 1}, {places})) +
                                                   one_of({tokens * routes, tokens})});
  Pattern result = any();
  Pattern pattern = just(ir::ScatterNd{}, {zeros(), maybe_broadcast(token), maybe_broadcast(result * share)});

  bool is_sound(const Captures& turn) const {
    const ir::Size count = turn[choices]->shape()[0];
    const ir::Size k = turn[choices]->shape()[1];
    const auto holds = [&](const Pattern& part, const ir::Shape& numbers) {
      return turn[part]->shape() == ir::Shape{2, 1} && ir::known_sizes(*turn[part]) == numbers;
    };
    return turn[choices]->producer()->input(0)->shape()[1] == turn[experts]->shape()[0] &&
           turn[column]->shape() == ir::Shape{count, k, 1} && holds(strides, {count, 1}) &&
           holds(sizes, {k, count}) && turn[tokens]->rank() == 1 &&
           k == static_cast<int64_t>(turn[routes] ? *turn[routes]->scalar() : 1) &&
           turn[shares]->shape() == ir::Shape{count * k, 1} && turn[share]->rank() == 2 &&
           turn[pattern]->shape() == ir::Shape{count, turn[result]->shape().back()};
  }

  // The expert's rows, and all the tokens that they are taken from.
  std::pair<Value*, Value*> input(const Captures& turn) const {
    for (const ir::Use& use : turn[tokens]->uses()) {
      const ir::Node* rows = use.node->output()->sole_consumer();
      Value* all = use.node->input(0);
      if (use.node->op() == ir::Gather{1} && all->rank() == 3 && all->shape()[0] == 1 &&
          all->shape()[1] == turn[choices]->shape()[0] && rows &&
          rows->op() == ir::Reshape{{turn[tokens]->shape()[0], all->shape()[2]}})
        return {rows->output(), all};
    }
    return {};
  }
};

Rule unrolled_loop() {
  const Turn turn;
  const Pattern earlier = any();
  const Pattern sum = earlier + turn.pattern;
  const auto rewrite = [=](Match& m) {
    const auto count = static_cast<size_t>(m[turn.experts]->shape()[0].constant_term());
    if (count < 2 || m[turn.expert]->scalar() != count - 1) return m.decline("it is not the last expert");
    Values rows(count);
    Values results(count);
    Value* tokens = nullptr;
    Value* rest = m.root();
    for (size_t expert = count; expert-- > 0;) {
      const Captures own = Captures::match(sum, rest);
      if (!own || own[turn.expert]->scalar() != expert || own[turn.one_hot] != m[turn.one_hot] ||
          own[turn.shares] != m[turn.shares] || !turn.is_sound(own))
        return m.decline("its experts are not routed alike");
      const auto [own_rows, all] = turn.input(own);
      if (!all || (tokens && tokens != all)) return m.decline("its experts do not read the same tokens");
      tokens = all;
      rows[expert] = own_rows;
      results[expert] = own[turn.result];
      rest = own[earlier];
    }
    if (!Captures::match(zeros(), rest)) return m.decline("its sum does not start from 0");
    Router router(m, m[turn.choices]);
    router.start_from(rows, tokens);
    return router.mix(results, m[turn.shares]);
  };
  return {sum, rewrite};
}

// The first value on the way up that is repeated for every expert.
Value* repeated_input(Value* value) {
  constexpr int kReach = 32;
  for (int step = 0; step < kReach && value->producer(); ++step) {
    if (value->producer_as<ir::Broadcast>()) return value;
    const Values& inputs = value->producer()->inputs();
    const auto next = std::ranges::find_if_not(inputs, [](const Value* input) { return is_weight(*input); });
    if (next == inputs.end()) break;
    value = *next;
  }
  return nullptr;
}

Rule dense_sum() {
  const Pattern choices = top_choices();
  const Pattern token = reshaped(op<ir::Iota>({}));
  const Pattern places = just(ir::Concat{2}, {maybe_broadcast(token), reshaped(choices)});
  const Pattern shares = any();
  const Pattern routing = just(ir::ScatterNd{}, {zeros(), places, shares});
  const Pattern factors = reshaped(just(ir::Transpose{{1, 0}}, {routing}));
  const Pattern results = such_that(any(), [](const Value& value) { return value.rank() == 3; });
  const Pattern terms = one_of({reshaped(results), results});
  const auto rewrite = [=](Match& m) {
    const ir::Size count = m[choices]->shape()[0];
    const ir::Size k = m[choices]->shape()[1];
    const ir::Shape& all = m[results]->shape();
    ir::Shape each_row = m[terms]->shape();
    each_row.back() = 1;
    Value* rows = repeated_input(m[results]);
    Value* tokens = rows ? rows->producer()->input(0) : nullptr;
    if (m[token]->shape() != ir::Shape{count, 1, 1} || m[places]->shape() != ir::Shape{count, k, 2} ||
        m[routing]->shape() != ir::Shape{count, all[0]} || all[1] != count ||
        m[factors]->shape() != each_row || each_row[0] != all[0] || m[terms]->shape().back() != all[2] ||
        !tokens || tokens->shape() != ir::Shape{1, count, rows->shape().back()})
      return m.decline("it is not a sum over the experts of each token");
    Router router(m, m[choices]);
    router.start_from({rows}, tokens);
    return router.mix({m[results]}, m[shares]);
  };
  return {just(ir::Reduce{ir::Reduction::kSum, {0}}, {terms * factors}), rewrite};
}

}  // namespace

bool raise_experts(PassContext& context) {
  return apply_rules(context, std::array{unrolled_loop(), dense_sum()});
}

}  // namespace tilefuse::passes
