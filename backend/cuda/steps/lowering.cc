#include "backend/cuda/steps/lowering.h"

#include <algorithm>
#include <vector>

namespace tilefuse::cuda {
namespace {

using enum Operation::Action;
using ir::Register;
using Kind = ir::Instruction::Kind;

class Lowering {
 public:
  explicit Lowering(const ir::Program& program) : instructions_(program.instructions()) {
    temporaries_.fill(kNothing);
  }

  std::optional<Code> run() {
    const auto end = static_cast<Register>(instructions_.size());
    hold_in_accumulator(kFirstInput, 0);
    for (Register next = 0; next < end; ++next) {
      if (instructions_[next].kind != Kind::kApply) continue;
      apply(instructions_[next]);
      hold_in_accumulator(next, next + 1);
    }
    if (end > 0) take(value_of(end - 1));
    if (!fits_ || operations_.size() > Code::kMaxOperations) return std::nullopt;
    Code code{static_cast<int>(operations_.size())};
    std::ranges::copy(operations_, code.operations);
    return code;
  }

 private:
  static constexpr Register kFirstInput = -1;
  static constexpr Register kNothing = -2;

  // A program may name its first input several times.
  Register value_of(Register name) const {
    const ir::Instruction& instruction = instructions_[name];
    return instruction.kind == Kind::kInput && instruction.input == 0 ? kFirstInput : name;
  }

  bool is_read_from(Register value, size_t position) const {
    const bool is_result = value == value_of(static_cast<Register>(instructions_.size() - 1));
    return is_result ||
           std::ranges::any_of(instructions_.subspan(position), [&](const ir::Instruction& reader) {
             return std::ranges::contains(reader.operands(), value,
                                          [&](Register name) { return value_of(name); });
           });
  }

  // A value is also put in a temporary, unless the next function is the last to need it, and finds it here.
  void hold_in_accumulator(Register value, size_t position) {
    accumulator_ = value;
    const auto next =
        std::ranges::find(instructions_.subspan(position), Kind::kApply, &ir::Instruction::kind);
    if (next == instructions_.end()) return;
    const bool is_displaced = next->function == Function::kSelect && value_of(next->arguments[1]) == value;
    if (!is_displaced && !is_read_from(value, next - instructions_.begin() + 1)) return;
    auto* const free =
        std::ranges::find_if(temporaries_, [&](Register held) { return !is_read_from(held, position); });
    fits_ &= free != temporaries_.end();
    if (!fits_) return;
    *free = value;
    operations_.push_back(
        {kKeep, Operation::Source::kAccumulator, static_cast<uint8_t>(free - temporaries_.begin())});
  }

  void emit(Operation::Action action, Register operand, Function function = {}) {
    using enum Operation::Source;
    Operation operation{action, kAccumulator, 0, function};
    if (operand != accumulator_) {
      const Kind kind = operand == kFirstInput ? Kind::kApply : instructions_[operand].kind;
      operation.source = kind == Kind::kApply ? kTemporary : kind == Kind::kInput ? kInput : kLiteral;
      operation.index = kind == Kind::kApply ? std::ranges::find(temporaries_, operand) - temporaries_.begin()
                                             : instructions_[operand].input;
      if (kind == Kind::kLiteral) {
        const ir::Instruction& literal = instructions_[operand];
        operation.literal =
            static_cast<float>(ir::Scalar::real(literal.literal).cast(literal.type).as_real());
      }
    }
    operations_.push_back(operation);
  }

  void take(Register value) {
    if (value != accumulator_) emit(kTake, value);
    accumulator_ = value;
  }

  void apply(const ir::Instruction& instruction) {
    const Function function = instruction.function;
    const Register x = value_of(instruction.operands().front());
    const Register y = value_of(instruction.operands().back());
    if (function == Function::kSelect) {
      emit(kHold, y);
      take(x);
      emit(kSelect, value_of(instruction.arguments[1]));
    } else if (function == Function::kCast) {
      take(x);
      if (instruction.type == ElementType::kBool) emit(kToBool, x);
      if (instruction.type == ElementType::kFloat16) emit(kToFloat16, x);
      if (instruction.type == ElementType::kBfloat16) emit(kToBfloat16, x);
    } else if (y == accumulator_ && x != y) {
      emit(kApplySwapped, x, function);
    } else {
      take(x);
      emit(kApply, y, function);
    }
    const bool is_own_action = function == Function::kSelect || function == Function::kCast;
    fits_ &= is_own_action || with_common_function<float>(function, [](const auto&) {});
  }

  std::span<const ir::Instruction> instructions_;
  std::vector<Operation> operations_;
  Register accumulator_ = kNothing;
  std::array<Register, Code::kTemporaries> temporaries_;
  bool fits_ = true;
};

}  // namespace

std::optional<Code> lower(const ir::Program& program) {
  return program.fits_float_lanes() ? Lowering(program).run() : std::nullopt;
}

}  // namespace tilefuse::cuda
