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

class MaskProof {
 public:
  MaskProof(Prover& prover, const ir::Node& attention)
      : prover_(prover),
        attention_(attention),
        last_(prover.context() - 1),
        shape_(attention.output()->shape()) {
    shape_.back() = attention.input(1)->shape().back();
  }

  CausalScores run() && {
    // The first and the last query suggest the scores and the window, and the proof decides.
    Step first = prover_.step(cells_, 0, 1);
    const Index first_head(attention_.output()->rank() - 2);
    result_.program = scores_at(first, first_head, 0, 0).value_or(ir::Program());
    int64_t oldest = last_;
    cells_.sweep(0, last_, [&](const Affine& key) {
      Step last = prover_.step(cells_, last_, 1);
      if (cells_.sample(key) < oldest &&
          !is_hidden(scores_at(last, first_head, last_, key), /*is_later=*/false))
        oldest = static_cast<int64_t>(cells_.sample(key));
    });
    result_.window = oldest > 0 ? last_ - oldest + 1 : 0;

    // Earlier keys come first: a bias shows there at once, but makes a cell of each key that is hidden.
    Index heads = first.shape(attention_.output());
    heads.resize(first_head.size());
    for (const bool is_later : {false, true}) {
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
  bool is_hidden(const std::optional<ir::Program>& scores, bool is_later) const {
    const double largest = is_later ? kLargestProductOfLaterKey : largest_product_of_earlier_key(attention_);
    return !scores || hides_key(*scores, result_.program, largest);
  }

  // Nothing for a key that the model has dropped from its cache.
  std::optional<ir::Program> scores_at(Step& step, Index index, const Affine& query, const Affine& key) {
    const Affine dropped = step.past() + step.added() - step.size(shape_.back());
    if (!cells_.at_most(dropped, key)) return std::nullopt;
    index.insert(index.end(), {query - step.past(), key - dropped});
    return specialize(cells_, attention_.op().as<ir::Attention>()->scores,
                      [&](int input) -> std::optional<Element> {
                        if (input == 0) return std::nullopt;
                        return step.broadcast_element(attention_.input(ir::Attention::kOperands + input - 1),
                                                      shape_, index);
                      });
  }

  void verify(Step& step, const Index& head, const Affine& query, const Affine& key) {
    const std::optional<ir::Program> scores = scores_at(step, head, query, key);
    const bool is_masked = is_hidden(scores, /*is_later=*/!cells_.at_most(key, query));
    const bool should_see =
        cells_.at_most(key, query) && (result_.window == 0 || !cells_.at_most(key + result_.window, query));
    if (should_see ? scores && ir::same_attributes({{"", *scores}}, {{"", result_.program}}) : is_masked)
      return;
    throw Unproved(fmt::format("in a step of {} tokens after {}, position {} {} position {}",
                               cells_.sample(step.added()), cells_.sample(step.past()), cells_.sample(query),
                               !should_see ? "sees"
                               : is_masked ? "does not see"
                                           : "has a weak mask or another bias, as in ALiBi, for",
                               cells_.sample(key)));
  }

  Prover& prover_;
  const ir::Node& attention_;
  int64_t last_;
  ir::Shape shape_;  // Of the scores.
  Cells cells_;
  CausalScores result_;
};

}  // namespace

CausalScores prove_causal(Prover& prover, const ir::Node& attention) {
  try {
    return MaskProof(prover, attention).run();
  } catch (const Unproved& failure) {
    refuse_paging("the mask of {} cannot be proved causal, with or without a window: {}",
                  ir::describe(attention.origins), failure.what());
  }
}

}  // namespace tilefuse::passes
