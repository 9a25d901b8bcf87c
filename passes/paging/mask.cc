#include "passes/paging/mask.h"

#include <ranges>

#include "ir/ops/attention.h"
#include "passes/paging/scores.h"

namespace tilefuse::passes {
namespace {

// A run of single tokens has no later keys, so paging gives that run's answer however weakly they are masked.
// This admits the -10000 of old exports, which is -9984 in bfloat16.
constexpr double kLargestProductOfLaterKey = 4940;

// Keys before a window are in every run, so their mask must outweigh any product that a model could work
// with. Beyond 2^24, float32 no longer tells weights apart that differ by a factor of e. The lowest float16
// is as far as that type goes.
double largest_product_of_earlier_key(const ir::Node& attention) {
  return attention.input(0)->element() == ElementType::kFloat16 ? 32'000 : 0x1p24;
}

// With the mask filled in at one index of the scores.
ir::Program program_at(Step& step, const ir::Node& attention, const Index& index, const ir::Value* bias) {
  const ir::Shape shape = shape_of_scores(attention);
  return specialize(
      step.cells(), attention.op().as<ir::Attention>()->scores, [&](int input) -> std::optional<Element> {
        const ir::Value* side = input == 0 ? nullptr : attention.input(ir::Attention::kOperands + input - 1);
        if (!side || side == bias) return std::nullopt;
        return step.broadcast_element(side, shape, index);
      });
}

bool are_same(const ir::Program& a, const ir::Program& b) {
  return ir::same_attributes({{"", a}}, {{"", b}});
}

class MaskProof {
 public:
  MaskProof(Prover& prover, const ir::Node& attention)
      : prover_(prover), attention_(attention), keys_(attention.input(1)->shape().back()) {}

  CausalScores run(bool needs_later_keys_hidden) && {
    // The first and the last query suggest the scores and the window, and the proof decides.
    Step first = prover_.step(cells_, 0, 1);
    const Index first_head(attention_.output()->rank() - 2);
    result_.bias = Bias::find(prover_, attention_);
    last_ = prover_.context() - 1;
    if (const std::optional<Index> index = index_of(first, first_head, 0, 0))
      result_.program = scores_at(first, *index);
    int64_t oldest = last_;
    cells_.sweep(0, last_, [&](const Affine& key) {
      Step last = prover_.step(cells_, last_, 1);
      if (cells_.sample(key) < oldest &&
          !is_hidden(last, index_of(last, first_head, last_, key), /*is_later=*/false))
        oldest = static_cast<int64_t>(cells_.sample(key));
    });
    result_.window = oldest > 0 ? last_ - oldest + 1 : 0;

    // Earlier keys come first: a bias shows there at once, but makes a cell of each key that is hidden.
    Index heads = first.shape(attention_.output());
    heads.resize(first_head.size());
    for (const bool is_later : {false, true}) {
      if (is_later && !needs_later_keys_hidden) break;
      cells_.sweep(0, last_, [&](const Affine& query) {
        cells_.sweep(is_later ? query + 1 : 0, is_later ? last_ : query, [&](const Affine& key) {
          prover_.in_every_step(cells_, query, is_later ? key : query, [&](Step& step) {
            step.for_each_index(heads, [&](const Index& head) { verify(step, head, query, key); });
          });
        });
      });
    }
    return std::move(result_);
  }

 private:
  // Nothing for a key that the model has dropped from its cache.
  std::optional<Index> index_of(Step& step, Index head, const Affine& query, const Affine& key) {
    const Affine dropped = step.past() + step.added() - step.size(keys_);
    if (!cells_.at_most(dropped, key)) return std::nullopt;
    head.insert(head.end(), {query - step.past(), key - dropped});
    return head;
  }

  ir::Program scores_at(Step& step, const Index& index) const {
    return program_at(step, attention_, index, result_.bias ? result_.bias->side() : nullptr);
  }

  bool is_hidden(Step& step, const std::optional<Index>& index, bool is_later) const {
    if (!index) return true;
    const std::optional<Bias>& bias = result_.bias;
    return hides_key({scores_at(step, *index), bias ? bias->in_model(step, *index).range(cells_) : Range()},
                     {result_.program, bias ? bias->range() : Range()},
                     is_later ? kLargestProductOfLaterKey : largest_product_of_earlier_key(attention_));
  }

  void verify(Step& step, const Index& head, const Affine& query, const Affine& key) {
    const std::optional<Index> index = index_of(step, head, query, key);
    const bool is_later = !cells_.at_most(key, query);
    const bool should_see =
        !is_later && (result_.window == 0 || !cells_.at_most(key + result_.window, query));
    const std::optional<Bias>& bias = result_.bias;
    const auto is_seen = [&] {
      return index && are_same(scores_at(step, *index), result_.program) &&
             (!bias ||
              bias->in_model(step, *index).is_same(cells_, bias->in_table(cells_, head, query, key)));
    };
    if (should_see ? is_seen() : is_hidden(step, index, is_later)) return;
    throw Unproved(fmt::format("in a step of {} tokens after {}, position {} {} position {}",
                               cells_.sample(step.added()), cells_.sample(step.past()), cells_.sample(query),
                               !should_see                        ? "sees"
                               : is_hidden(step, index, is_later) ? "does not see"
                                                                  : "has a weak mask or another bias for",
                               cells_.sample(key)));
  }

  Prover& prover_;
  const ir::Node& attention_;
  int64_t last_ = 0;
  ir::Size keys_;
  Cells cells_;
  CausalScores result_;
};

}  // namespace

CausalScores prove_causal(Prover& prover, const ir::Node& attention, const Paging& paging) {
  try {
    return MaskProof(prover, attention).run(!paging.is_cached_branch);
  } catch (const Unproved& failure) {
    refuse_paging("the mask of {} cannot be proved causal, with or without a window: {}",
                  ir::describe(attention.origins), failure.what());
  }
}

CausalScores prove_unmasked(Prover& prover, const ir::Node& attention) {
  const ir::Shape shape = shape_of_scores(attention);
  std::optional<ir::Program> first;
  const auto treats_all_alike = [&](Step& step, const Affine& position) {
    Index sizes;
    for (const ir::Size& size : shape) sizes.push_back(step.size(size));
    sizes[sizes.size() - 2] = 1;
    bool is_alike = true;
    step.for_each_index(sizes, [&](Index index) {
      index[index.size() - 2] = position - step.past();
      const ir::Program program = program_at(step, attention, index, nullptr);
      if (!first) first = program;
      is_alike &= are_same(program, *first);
    });
    return is_alike;
  };
  if (!prover.always(treats_all_alike))
    refuse_paging("{} cannot be proved to see all of its encoder's positions alike",
                  ir::describe(attention.origins));
  return {first.value_or(ir::Program())};
}

}  // namespace tilefuse::passes
