#include "passes/paging/scores.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

namespace tilefuse::passes {
namespace {

using ir::Function;
using ir::Register;
using Kind = ir::Instruction::Kind;

// exp(-104) is 0 in float32.
constexpr double kNoWeight = -104;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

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

  Cells& cells_;
  std::span<const ir::Instruction> all_;
  Registers registers_;
  std::map<Register, Register> emitted_;
  ir::Program result_;
};

struct Range {
  double low;
  double high;
};

// Whether the function is monotonic in each operand while the other is fixed, so that its extremes are at
// corners.
bool is_monotonic(const ir::Instruction& instruction, const Range& second) {
  using enum Function;
  if (instruction.function == kDiv) return second.low > 0 || second.high < 0;
  return std::ranges::contains(
      std::array{kCast, kAdd, kSub, kMul, kMin, kMax, kNeg, kExp, kTanh, kAtan, kErf, kSigmoid, kSoftplus},
      instruction.function);
}

Range range_of(const ir::Instruction& instruction, std::span<const Range> earlier, const Range& product) {
  if (instruction.kind == Kind::kInput) return product;
  if (instruction.kind == Kind::kLiteral) return {instruction.literal, instruction.literal};
  const Range& x = earlier[instruction.arguments[instruction.function == Function::kSelect ? 1 : 0]];
  const Range& y = earlier[instruction.operands().back()];
  if (instruction.function == Function::kSelect) return {std::min(x.low, y.low), std::max(x.high, y.high)};
  if (!is_float(instruction.type) || !is_monotonic(instruction, y))
    return {ir::lowest_of(instruction.type).as_real(), ir::largest_of(instruction.type).as_real()};
  Range range{kInfinity, -kInfinity};
  for (const double a : {x.low, x.high}) {
    for (const double b : {y.low, y.high}) {
      const double corner =
          ir::apply(instruction.function, {ir::Scalar::real(a), ir::Scalar::real(b)}).as_real();
      if (std::isnan(corner)) return {-kInfinity, kInfinity};
      range = {std::min(range.low, corner), std::max(range.high, corner)};
    }
  }
  return range;
}

Range range_of(const ir::Program& program, const Range& product) {
  std::vector<Range> ranges;
  for (const ir::Instruction& instruction : program.instructions())
    ranges.push_back(range_of(instruction, ranges, product));
  return ranges.empty() ? product : ranges.back();
}

}  // namespace

ir::Program specialize(Cells& cells, const ir::Program& program, const Registers::Input& known) {
  return Specializer(cells, program, known).run();
}

bool hides_key(const ir::Program& masked, const ir::Program& seen, double largest_product) {
  const Range product{-largest_product, largest_product};
  return range_of(masked, product).high - range_of(seen, product).low <= kNoWeight;
}

}  // namespace tilefuse::passes
