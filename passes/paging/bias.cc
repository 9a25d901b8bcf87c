#include "passes/paging/bias.h"

#include <cmath>
#include <ranges>

#include "ir/ops/attention.h"

namespace tilefuse::passes {
namespace {

// Among three neighbours. A mask makes a greater difference.
constexpr double kMostSpread = 1000;
// A table takes time and room for each head and position.
constexpr int64_t kLongestTable = 1 << 14;

std::vector<Index> heads_of(Prover& prover, const ir::Shape& scores) {
  Cells none;
  Step first = prover.step(none, 0, 1);
  ir::Extents counts;
  for (const ir::Size& size : std::span(scores).first(scores.size() - 2))
    counts.push_back(static_cast<int64_t>(none.pin(first.size(size))));
  std::vector<Index> heads;
  ir::for_each_index(counts,
                     [&](const ir::Extents& index) { heads.emplace_back(index.begin(), index.end()); });
  return heads;
}

}  // namespace

ir::Shape shape_of_scores(const ir::Node& attention) {
  ir::Shape shape = attention.output()->shape();
  shape.back() = attention.input(1)->shape().back();
  return shape;
}

std::optional<Bias> Bias::find(Prover& prover, const ir::Node& attention) {
  constexpr int64_t kQuery = 2;
  const ir::Shape shape = shape_of_scores(attention);
  const std::vector<Index> heads = heads_of(prover, shape);
  Cells none;
  if (prover.context() <= kQuery || prover.step(none, kQuery, 1).size(shape.back()) != kQuery + 1)
    return std::nullopt;
  for (const ir::Value* side : attention.op().as<ir::Attention>()->sides<ir::Value*>(attention.inputs())) {
    if (!ir::is_float32_or_half(side->element())) continue;
    Bias bias(prover, side, shape);
    Range seen{INFINITY, -INFINITY};
    for (const Index& head : heads) {
      for (int64_t key = 0; key <= kQuery; ++key) {
        const double value = bias.sample(head, kQuery, key);
        seen = seen.joined({value, value});
      }
      bias.is_by_distance_ |= bias.sample(head, kQuery, 0) != bias.sample(head, kQuery - 1, 0);
    }
    if (seen.low == seen.high || seen.high - seen.low >= kMostSpread) continue;
    prover.shorten_context(kLongestTable);
    bias.tabulate(heads);
    return bias;
  }
  return std::nullopt;
}

double Bias::sample(const Index& head, int64_t query, int64_t key) const {
  Cells none;
  Index index = head;
  index.insert(index.end(), {0, key});
  return in_model(prover_->step(none, query, 1), index).pin(none).as_real();
}

Element Bias::in_model(const Step& step, const Index& index) const {
  return step.keeping_terms().broadcast_element(side_, shape_, index);
}

Element Bias::in_table(Cells& cells, Index head, const Affine& query, const Affine& key) const {
  const int64_t last = prover_->context() - 1;
  head.insert(head.end(), {0, is_by_distance_ ? last - query + key : key});
  return in_model(prover_->step(cells, last, 1), head);
}

void Bias::tabulate(std::span<const Index> heads) {
  const int64_t context = prover_->context();
  const ir::Tensor all = ir::Tensor::allocate(ElementType::kFloat32, {std::ssize(heads), context});
  range_ = {INFINITY, -INFINITY};
  int64_t length = 1;
  for (const auto [number, head] : std::views::enumerate(heads)) {
    float* row = reinterpret_cast<float*>(all.data) + number * context;
    Cells cells;
    cells.sweep(0, context - 1, [&](const Affine& place) {
      const Element element =
          in_table(cells, head, is_by_distance_ ? place : context - 1, is_by_distance_ ? 0 : place);
      const auto last = static_cast<int64_t>(cells.at_last(place).constant_term());
      for (auto at = static_cast<int64_t>(cells.sample(place)); at <= last; ++at) {
        row[at] = static_cast<float>(
            element
                .at([&](const Affine& x) { return x.constant_term() + ir::Integer{x.coefficient(0)} * at; })
                .as_real());
        range_ = range_.joined({row[at], row[at]});
        if (at > 0 && row[at] != row[at - 1]) length = std::max(length, at + 1);
      }
    });
  }
  table_ = ir::Tensor{all.narrowed(1, 0, length)}.cast(ElementType::kFloat32);
}

}  // namespace tilefuse::passes
