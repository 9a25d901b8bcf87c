#include <map>

#include "ir/ops/attention.h"
#include "passes/paging/probe.h"

namespace tilefuse::passes {
namespace {

using ir::Function;
using ir::Register;
using Kind = ir::Instruction::Kind;

// The oldest exports hide a key with -10000, whose weight is 0 in float32 too.
constexpr double kHidden = -9984;

// A program of the scores alone, from one whose other inputs are known.
class Specializer {
 public:
  Specializer(const ir::Program& program, std::span<const double> sides) : all_(program.instructions()) {
    for (const ir::Instruction& instruction : all_) constants_.push_back(fold(instruction, sides));
  }

  ir::Program run() && {
    if (!all_.empty()) emit(static_cast<Register>(all_.size() - 1));
    const bool does_nothing =
        result_.instructions().size() == 1 && result_.instructions()[0].kind == Kind::kInput;
    return does_nothing ? ir::Program() : std::move(result_);
  }

 private:
  std::optional<ir::Scalar> fold(const ir::Instruction& instruction, std::span<const double> sides) const {
    if (instruction.kind == Kind::kLiteral)
      return ir::Scalar::real(instruction.literal).cast(instruction.type);
    if (instruction.kind == Kind::kInput) {
      if (instruction.input == 0) return std::nullopt;
      return ir::Scalar::real(sides[instruction.input - 1]).cast(instruction.type);
    }
    ir::Arguments arguments;
    for (size_t i = 0; i < instruction.operands().size(); ++i) {
      const std::optional<ir::Scalar>& operand = constants_[instruction.arguments[i]];
      if (!operand) return std::nullopt;
      arguments[i] = *operand;
    }
    return ir::apply(instruction.function, arguments).cast(instruction.type);
  }

  std::optional<double> known(Register r) const { return constants_[r].transform(&ir::Scalar::as_real); }

  // The operand that an instruction merely passes on. The sign of a zero score does not matter.
  std::optional<Register> passed_on(const ir::Instruction& instruction) const {
    const auto [x, y, z] = instruction.arguments;
    if (instruction.function == Function::kSelect && known(x)) return known(x) == 0 ? z : y;
    if (instruction.function == Function::kSub && known(y) == 0) return x;
    if (instruction.function != Function::kAdd && instruction.function != Function::kMul) return std::nullopt;
    const double neutral = instruction.function == Function::kMul ? 1 : 0;
    return known(y) == neutral ? x : known(x) == neutral ? std::optional(y) : std::nullopt;
  }

  Register emit(Register r) {
    if (const auto done = emitted_.find(r); done != emitted_.end()) return done->second;
    const ir::Instruction& instruction = all_[r];
    if (const std::optional<double> value = known(r))
      return emitted_[r] = result_.literal(*value, instruction.type);
    if (instruction.kind == Kind::kInput) return emitted_[r] = result_.input(0, instruction.type);
    if (const std::optional<Register> operand = passed_on(instruction)) return emitted_[r] = emit(*operand);
    std::vector<Register> operands;
    for (const Register operand : instruction.operands()) operands.push_back(emit(operand));
    return emitted_[r] = result_.apply(instruction.function, operands, instruction.type);
  }

  std::span<const ir::Instruction> all_;
  std::vector<std::optional<ir::Scalar>> constants_;
  std::map<Register, Register> emitted_;
  ir::Program result_;
};

// An attention's side inputs in one probe, and the scores that they make of products of 0.
class Masking {
 public:
  Masking(const ir::Node& attention, Probe& probe) : probe_(probe) {
    const uint64_t zero = 0;
    views_.push_back(ir::TensorView::dense(attention.input(0)->element(), {}, &zero));
    ir::Extents shape{probe.added(), probe.past() + probe.added()};
    for (const ir::Value* side : std::span(attention.inputs()).subspan(ir::Attention::kOperands))
      shape = ir::broadcast_extents(shape, views_.emplace_back(probe.evaluate(side)).shape);
    for (ir::TensorView& view : views_) view = view.broadcast_to(shape);
    scores_ = ir::Tensor::allocate(ElementType::kFloat64, shape);
    attention.op().as<ir::Attention>()->scores.evaluate(views_, scores_);
    views_.erase(views_.begin());
  }

  // Of the last token's own key.
  std::vector<double> sides_when_seen() const {
    std::vector<double> values;
    for (const ir::TensorView& side : views_) values.push_back(side.get(last()).as_real());
    return values;
  }

  // The keys that the last token sees, counted back from its own; 0 if that is all of them.
  int64_t window() const {
    ir::Extents index = last();
    while (index.back() >= 0 && !is_hidden(index)) --index.back();
    return index.back() < 0 ? 0 : scores_.shape.back() - 1 - index.back();
  }

  void verify(const ir::Node& attention, int64_t window, std::span<const double> sides) const {
    ir::for_each_index(scores_.shape, [&](const ir::Extents& index) {
      const int64_t query = probe_.past() + index[index.size() - 2];
      const int64_t key = index.back();
      const bool is_seen = key <= query && (window == 0 || key > query - window);
      if (is_seen == is_hidden(index)) {
        refuse_paging("the mask of {} is not causal, with or without a window: position {} {} position {}",
                      ir::describe(attention.origins), query, is_seen ? "does not see" : "sees", key);
      }
    });
    ir::for_each_index(scores_.shape, [&](const ir::Extents& index) {
      for (size_t i = 0; i < sides.size() && !is_hidden(index); ++i) {
        if (views_[i].get(index).as_real() != sides[i])
          refuse_paging(
              "the scores of {} have a mask or bias that varies among the keys that are seen, as ALiBi does",
              ir::describe(attention.origins));
      }
    });
  }

 private:
  bool is_hidden(const ir::Extents& index) const { return scores_.get(index).as_real() <= kHidden; }
  ir::Extents last() const { return ir::index_at(scores_.shape, scores_.count() - 1); }

  const Probe& probe_;
  std::vector<ir::TensorView> views_;
  ir::Tensor scores_;
};

}  // namespace

CausalScores recognise_mask(const Decoder& decoder, const ir::Node& attention, std::span<Probe> probes) {
  for (const ir::Value* side : std::span(attention.inputs()).subspan(ir::Attention::kOperands)) {
    if (!decoder.is_positional(side))
      refuse_paging("the mask of {} depends on the tokens", ir::describe(attention.origins));
  }
  const Masking at_end(attention, probes.back());
  const std::vector<double> sides = at_end.sides_when_seen();
  const int64_t window = at_end.window();
  for (Probe& probe : probes.first(probes.size() - 1))
    Masking(attention, probe).verify(attention, window, sides);
  at_end.verify(attention, window, sides);
  // A mask in chunks looks like a window from the end of each, but not just after the first.
  if (window > 0) {
    Probe at_edge(decoder, window - 1, 2);
    Masking(attention, at_edge).verify(attention, window, sides);
  }
  return {Specializer(attention.op().as<ir::Attention>()->scores, sides).run(), window};
}

}  // namespace tilefuse::passes
