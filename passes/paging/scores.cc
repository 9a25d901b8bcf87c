#include "passes/paging/scores.h"

#include <map>

namespace tilefuse::passes {
namespace {

using ir::Function;
using ir::Register;
using Kind = ir::Instruction::Kind;

// exp(-104) is 0 in float32.
constexpr double kNoWeight = -104;

class Specializer {
 public:
  Specializer(Cells& cells, const ir::Program& program, const Registers::Input& known)
      : cells_(cells), all_(program.instructions()), registers_(cells, program, known) {}

  ir::Program run() && {
    if (!all_.empty()) emit(static_cast<Register>(all_.size() - 1));
    const bool does_nothing =
        result_.instructions().size() == 1 && result_.instructions()[0].kind == Kind::kInput;
    return does_nothing ? ir::Program() : std::move(result_);
  }

 private:
  std::optional<double> known(Register r) {
    return registers_[r].transform([&](const Element& element) { return element.pin(cells_).as_real(); });
  }

  // The operand that an instruction merely passes on. The sign of a zero score does not matter.
  std::optional<Register> passed_on(const ir::Instruction& instruction) {
    const auto [x, y, unused] = instruction.arguments;
    if (instruction.function == Function::kSelect) return registers_.branch_of(instruction);
    if (instruction.function == Function::kSub && known(y) == 0) return x;
    if (instruction.function != Function::kAdd && instruction.function != Function::kMul) return std::nullopt;
    const double neutral = instruction.function == Function::kMul ? 1 : 0;
    return known(y) == neutral ? x : known(x) == neutral ? std::optional(y) : std::nullopt;
  }

  Register bias(ElementType type) {
    const Register given = result_.input(1, ElementType::kFloat32);
    return type == ElementType::kFloat32 ? given : result_.apply(Function::kCast, std::array{given}, type);
  }

  Register emit(Register r) {
    if (const auto done = emitted_.find(r); done != emitted_.end()) return done->second;
    const ir::Instruction& instruction = all_[r];
    if (const std::optional<double> value = known(r))
      return emitted_[r] = result_.literal(*value, instruction.type);
    if (instruction.kind == Kind::kInput)
      return emitted_[r] =
                 instruction.input == 0 ? result_.input(0, instruction.type) : bias(instruction.type);
    if (const std::optional<Register> operand = passed_on(instruction)) return emitted_[r] = emit(*operand);
    std::vector<Register> operands;
    for (const Register operand : instruction.operands()) operands.push_back(emit(operand));
    return emitted_[r] = result_.apply(instruction.function, operands, instruction.type);
  }

  Cells& cells_;
  std::span<const ir::Instruction> all_;
  Registers registers_;
  std::map<Register, Register> emitted_;
  ir::Program result_;
};

Range range_of(const ir::Program& program, const std::array<Range, 2>& inputs) {
  std::vector<Range> ranges;
  for (const ir::Instruction& one : program.instructions()) {
    ranges.push_back(one.kind == Kind::kInput ? inputs.at(one.input)
                     : one.kind == Kind::kLiteral
                         ? Range{one.literal, one.literal}
                         : passes::range_of(one.function, one.type,
                                            ranges[one.arguments[one.function == Function::kSelect ? 1 : 0]],
                                            ranges[one.operands().back()]));
  }
  return ranges.empty() ? inputs[0] : ranges.back();
}

}  // namespace

ir::Program specialize(Cells& cells, const ir::Program& program, const Registers::Input& known) {
  return Specializer(cells, program, known).run();
}

bool hides_key(const Score& masked, const Score& seen, double largest_product) {
  const Range product{-largest_product, largest_product};
  return range_of(masked.program, {product, masked.bias}).high -
             range_of(seen.program, {product, seen.bias}).low <=
         kNoWeight;
}

}  // namespace tilefuse::passes
