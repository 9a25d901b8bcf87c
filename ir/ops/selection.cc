#include "ir/ops/selection.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/error.h"

namespace tilefuse::ir {
namespace {

bool is_below(const Scalar& a, const Scalar& b) {
  if (!a.is_real()) return a.as_integer() < b.as_integer();
  return !std::isnan(a.as_real()) && !(a.as_real() >= b.as_real());
}

// 0, 1, ..., count - 1 in the order of `precedes`.
template <class Precedes>
std::vector<int64_t> sorted_positions(int64_t count, const Precedes& precedes) {
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, precedes);
  return order;
}

// Fills a vector with the first of `positions`.
void store(const std::vector<int64_t>& positions, const TensorView& vector) {
  copy_elements(TensorView::dense(ElementType::kInt64, vector.shape, positions.data()), vector);
}

class Box {
 public:
  explicit Box(const Row& corners) {
    for (int axis = 0; axis < 2; ++axis) {
      const auto one = static_cast<float>(corners.get(axis).as_real());
      const auto other = static_cast<float>(corners.get(axis + 2).as_real());
      std::tie(low_[axis], high_[axis]) = std::minmax(one, other);
    }
  }

  float intersection_over_union(const Box& other) const {
    float shared = 1;
    for (int axis = 0; axis < 2; ++axis)
      shared *=
          std::max(std::min(high_[axis], other.high_[axis]) - std::max(low_[axis], other.low_[axis]), 0.0F);
    return shared > 0 ? shared / (area() + other.area() - shared) : 0;
  }

 private:
  float area() const { return (high_[0] - low_[0]) * (high_[1] - low_[1]); }

  std::array<float, 2> low_{};
  std::array<float, 2> high_{};
};

}  // namespace

Types TopPositions::infer(Inference& inference) const {
  Shape shape = inference.only_input().shape;
  check_axis(0, inference.only_input());
  inference.require_at_most(count, shape.back(), "it asks for more elements than the axis has");
  shape.back() = count;
  return {{ElementType::kInt64, shape}};
}

void TopPositions::evaluate(const Evaluation& evaluation) const {
  const TensorView& input = evaluation.inputs[0];
  if (evaluation.output().count() == 0) return;
  for_each_index(input.shape.first(input.rank() - 1), [&](const Extents& index) {
    const Row row(input, index);
    const auto precedes = [&](int64_t a, int64_t b) {
      return largest ? is_below(row.get(b), row.get(a)) : is_below(row.get(a), row.get(b));
    };
    store(sorted_positions(input.shape.back(), precedes), evaluation.output().at(index));
  });
}

Types RowOrder::infer(Inference& inference) const {
  const Type& input = inference.only_input();
  if (input.rank() != 2) fail(ErrorKind::kInvalidModel, "{} is not a matrix", input);
  return {{ElementType::kInt64, {input.shape[0]}}};
}

void RowOrder::evaluate(const Evaluation& evaluation) const {
  const TensorView& input = evaluation.inputs[0];
  const auto precedes = [&](int64_t a, int64_t b) {
    const Row one(input, {a});
    const Row other(input, {b});
    for (int64_t i = 0; i < input.shape[1]; ++i) {
      if (is_below(one.get(i), other.get(i))) return true;
      if (is_below(other.get(i), one.get(i))) break;
    }
    return false;
  };
  store(sorted_positions(input.shape[0], precedes), evaluation.output());
}

Types TruePositions::infer(Inference& inference) const {
  const Type& input = inference.only_input();
  if (input.element != ElementType::kBool || input.rank() != 1)
    fail(ErrorKind::kInvalidModel, "{} is not a vector of bools", input);
  return {{ElementType::kInt64, {count}}};
}

void TruePositions::evaluate(const Evaluation& evaluation) const {
  const TensorView& flags = evaluation.inputs[0];
  std::vector<int64_t> found;
  for (int64_t i = 0; i < flags.shape[0]; ++i) {
    if (flags.data[i * flags.strides[0]] != std::byte{0}) found.push_back(i);
  }
  if (std::ssize(found) != evaluation.output().count())
    fail(ErrorKind::kInvalidArgument, "{} elements are true, not {}", found.size(),
         evaluation.output().count());
  store(found, evaluation.output());
}

Types SuppressBoxes::infer(Inference& inference) const {
  const std::span<const Type> inputs =
      inference.inputs(inference.inputs().size() > kLeastScore ? kLeastScore + 1 : kLeastScore);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const size_t rank = i < kMostOverlap ? 3 : 0;
    if (inputs[i].element != ElementType::kFloat32 || inputs[i].rank() != rank)
      fail(ErrorKind::kInvalidModel, "{} is not float32 with {} axes", inputs[i], rank);
  }
  const Shape& boxes = inputs[kBoxes].shape;
  const Shape& scores = inputs[kScores].shape;
  inference.require_equal(boxes[0], scores[0], "the boxes and the scores differ in their batch");
  inference.require_equal(boxes[1], scores[2], "each box needs one score for each class");
  inference.require_equal(boxes[2], 4, "a box must be four numbers");
  return {{ElementType::kInt64, {scores[0], scores[1], count}}};
}

void SuppressBoxes::evaluate(const Evaluation& evaluation) const {
  const std::span<const TensorView> inputs = evaluation.inputs;
  const TensorView& output = evaluation.output();
  if (output.count() == 0) return;
  const double most_overlap = inputs[kMostOverlap].get({}).as_real();
  const bool has_least = inputs.size() > kLeastScore;
  const double least_score = has_least ? inputs[kLeastScore].get({}).as_real() : 0;

  for_each_index(output.shape.first(2), [&](const Extents& index) {
    const Row scores(inputs[kScores], index);
    std::vector<int64_t> candidates;
    for (int64_t i = 0; i < inputs[kScores].shape.back(); ++i) {
      if (!has_least || scores.get(i).as_real() > least_score) candidates.push_back(i);
    }
    std::ranges::stable_sort(candidates,
                             [&](int64_t a, int64_t b) { return is_below(scores.get(b), scores.get(a)); });

    std::vector<int64_t> chosen(output.shape.back(), -1);
    std::vector<Box> kept;
    for (const int64_t candidate : candidates) {
      const Box box(Row(inputs[kBoxes], {index[0], candidate}));
      const auto suppresses = [&](const Box& better) {
        return box.intersection_over_union(better) > most_overlap;
      };
      if (std::ranges::any_of(kept, suppresses)) continue;
      chosen[kept.size()] = candidate;
      kept.push_back(box);
      if (kept.size() == chosen.size()) break;
    }
    store(chosen, output.at(index));
  });
}

}  // namespace tilefuse::ir
