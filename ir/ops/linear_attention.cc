#include "ir/ops/linear_attention.h"

#include "support/error.h"

namespace tilefuse::ir {
namespace {

double dot(const Row& row, std::span<const double> column) {
  double sum = 0;
  for (int64_t i = 0; i < std::ssize(column); ++i) sum += row.get(i).as_real() * column[i];
  return sum;
}

}  // namespace

Types LinearAttention::infer(Inference& inference) {
  const std::span<const Type> inputs =
      inference.inputs(inference.inputs().size() > kRates ? kRates + 1 : kRates);
  const Type& state = inputs[kState];
  const Type& queries = inputs[kQueries];
  if (!is_float(state.element) || state.rank() != 4 || queries.rank() != 5)
    fail(ErrorKind::kInvalidModel, "{} and {} are not a state and queries", state, queries);
  const auto by_token = [&](const Shape& tail) {
    Type type{state.element, {state.shape[0], queries.shape[1], state.shape[1]}};
    type.shape.insert(type.shape.end(), tail.begin(), tail.end());
    return type;
  };
  const Size& group = queries.shape[3];
  const Size& k = state.shape[2];
  const Size& v = state.shape[3];
  const Types wanted{state, by_token({group, k}), by_token({k}), by_token({v}), by_token({k}), by_token({})};
  for (size_t i = kQueries; i < inputs.size(); ++i) {
    const std::string complaint = fmt::format("it has {} where its state needs {}", inputs[i], wanted[i]);
    if (inputs[i].element != state.element || inputs[i].rank() != wanted[i].rank())
      fail(ErrorKind::kInvalidModel, "{}", complaint);
    for (size_t axis = 0; axis < wanted[i].rank(); ++axis)
      inference.require_equal(inputs[i].shape[axis], wanted[i].shape[axis], complaint);
  }
  return {by_token({group, v}), state};
}

// The columns of a state never meet, so each is taken through all the tokens by itself.
void LinearAttention::evaluate(const Evaluation& evaluation) {
  const std::span<const TensorView> inputs = evaluation.inputs;
  const TensorView& outputs = evaluation.outputs[0];
  if (outputs.count() == 0 && inputs[kState].count() == 0) return;
  constexpr std::array<int64_t, 4> kByColumn{0, 1, 3, 2};
  const TensorView first = inputs[kState].transposed(kByColumn);
  const TensorView last = evaluation.outputs[1].transposed(kByColumn);
  const Tensor memory = Tensor::allocate(ElementType::kFloat64, {first.shape.back()});
  const std::span column(reinterpret_cast<double*>(memory.data), memory.count());

  for_each_index(first.shape.first(3), [&](const Extents& index) {
    copy_elements(first.at(index), memory);
    for (int64_t t = 0; t < outputs.shape[1]; ++t) {
      const Extents token{index[0], t, index[1]};
      const Row key(inputs[kKeys], token);
      const Row decays(inputs[kDecays], token);
      for (int64_t i = 0; i < std::ssize(column); ++i) column[i] *= decays.get(i).as_real();
      double written = Row(inputs[kValues], token).get(index[2]).as_real();
      if (inputs.size() > kRates)
        written = inputs[kRates].get(token).as_real() * (written - dot(key, column));
      for (int64_t i = 0; i < std::ssize(column); ++i) column[i] += key.get(i).as_real() * written;
      for (int64_t member = 0; member < outputs.shape[3]; ++member) {
        const Extents query{index[0], t, index[1], member};
        Row(outputs, query).set(index[2], Scalar::real(dot(Row(inputs[kQueries], query), column)));
      }
    }
    copy_elements(memory, last.at(index));
  });
}

}  // namespace tilefuse::ir
