#include "backend/cpu/microkernels/register_epilogue.h"

#include <algorithm>
#include <cmath>

namespace tilefuse::cpu {
namespace {

using ir::Function;
using Kind = ir::Instruction::Kind;

// A function of the product and one other operand.
struct Step {
  Function function;
  ir::Register result;
  ir::Register product;
  ir::Instruction other;
  bool is_product_first;
};

// The only reader of the product, if it has two operands in float32.
std::optional<Step> first_step(std::span<const ir::Instruction> all) {
  const auto is_product = [&](ir::Register one) {
    return all[one].kind == Kind::kInput && all[one].input == 0;
  };
  const auto reads_product = [&](const ir::Instruction& one) {
    return std::ranges::any_of(one.operands(), is_product);
  };
  if (std::ranges::count_if(all, reads_product) != 1) return std::nullopt;
  const auto reader = std::ranges::find_if(all, reads_product);
  if (reader->operands().size() != 2 || reader->type != ElementType::kFloat32) return std::nullopt;

  const int own = is_product(reader->arguments[0]) ? 0 : 1;
  return Step{reader->function, static_cast<ir::Register>(reader - all.begin()), reader->arguments[own],
              all[reader->arguments[1 - own]], own == 0};
}

bool adds_side_input(const Step& step) {
  return step.function == Function::kAdd && step.other.kind == Kind::kInput && step.other.input != 0;
}

bool applies_number(const Step& step, Function function) {
  return step.function == function && step.other.kind == Kind::kLiteral && step.is_product_first &&
         !std::isnan(step.other.literal);
}

}  // namespace

RegisterEpilogue::RegisterEpilogue(const ir::Program& epilogue) : rest_(epilogue) {
  std::optional<Step> step = first_step(rest_.instructions());
  while (step && adds_side_input(*step) && addends_.size() < PostOps::kMostAddends) {
    addends_.push_back(step->other.input);
    rest_ = rest_.bypassing(step->result, step->product);
    step = first_step(rest_.instructions());
  }
  using Rectifier = PostOps::Rectifier;
  for (const auto& [function, field] : {std::pair{Function::kLeakyRelu, &Rectifier::slope},
                                        {Function::kMax, &Rectifier::floor},
                                        {Function::kMin, &Rectifier::ceiling}}) {
    if (!step || !applies_number(*step, function)) continue;
    if (!rectifier_) rectifier_.emplace();
    (*rectifier_).*field = static_cast<float>(step->other.literal);
    rest_ = rest_.bypassing(step->result, step->product);
    step = first_step(rest_.instructions());
  }
}

bool RegisterEpilogue::suit(const ProgramInputs& inputs) const {
  return std::ranges::all_of(addends_, [&](int position) { return inputs[position].has_float_rows(); });
}

PostOps RegisterEpilogue::post_ops(const ProgramInputs& inputs, const Matrix& to) const {
  PostOps post_ops{.to = to.floats(), .to_stride = to.row_stride, .rectifier = rectifier_};
  for (const int position : addends_)
    post_ops.addends[post_ops.addend_count++] = {inputs[position].floats(), inputs[position].row_stride};
  return post_ops;
}

}  // namespace tilefuse::cpu
