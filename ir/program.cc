#include "ir/program.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>

#include "support/error.h"

namespace tilefuse::ir {

using Kind = Instruction::Kind;

Program Program::of(Function function, std::span<const ElementType> inputs, ElementType target) {
  Program program;
  std::vector<Register> operands;
  for (const ElementType type : inputs)
    operands.push_back(program.input(static_cast<int>(operands.size()), type));
  program.apply(function, operands, target);
  return program;
}

Register Program::append(const Instruction& instruction) {
  instructions_.push_back(instruction);
  return static_cast<Register>(instructions_.size() - 1);
}

Register Program::input(int position, ElementType type) {
  return append({.kind = Kind::kInput, .type = type, .input = position});
}

Register Program::literal(double value, ElementType type) {
  return append({.kind = Kind::kLiteral, .type = type, .literal = value});
}

Register Program::apply(Function function, std::span<const Register> operands, ElementType target) {
  std::vector<ElementType> types;
  for (const Register operand : operands) {
    if (operand < 0 || operand >= std::ssize(instructions_)) {
      fail(ErrorKind::kInvalidModel, "{} reads register {}, which is not yet defined", function, operand);
    }
    types.push_back(instructions_[operand].type);
  }
  Instruction instruction{
      .kind = Kind::kApply, .type = result_type(function, types, target), .function = function};
  std::ranges::copy(operands, instruction.arguments.begin());
  return append(instruction);
}

Register Program::splice(const Program& other, std::span<const Register> arguments) {
  if (other.empty()) return arguments.front();
  std::vector<Register> renamed;
  for (Instruction instruction : other.instructions_) {
    for (size_t i = 0; i < instruction.operands().size(); ++i) {
      instruction.arguments[i] = renamed[instruction.arguments[i]];
    }
    renamed.push_back(instruction.kind == Kind::kInput ? arguments[instruction.input] : append(instruction));
  }
  return renamed.back();
}

Program Program::bypassing(Register skipped, Register instead) const {
  constexpr Register kNotCopied = -1;
  Program result;
  std::vector<Register> renamed(instructions_.size(), kNotCopied);
  const std::function<Register(Register)> copy = [&](Register original) -> Register {
    if (original == skipped) return copy(instead);
    if (renamed[original] != kNotCopied) return renamed[original];
    Instruction instruction = instructions_[original];
    for (size_t i = 0; i < instruction.operands().size(); ++i)
      instruction.arguments[i] = copy(instruction.arguments[i]);
    return renamed[original] = result.append(instruction);
  };
  copy(static_cast<Register>(instructions_.size() - 1));
  const Instruction& last = result.instructions_.back();
  return last.kind == Kind::kInput && last.input == 0 ? Program() : result;
}

ElementType Program::infer(std::span<const ElementType> inputs) const {
  if (inputs.empty() || inputs.size() > kMaxInputs || instructions_.size() > kMaxInstructions) {
    fail(ErrorKind::kInvalidModel, "a program has {} inputs and {} instructions", inputs.size(),
         instructions_.size());
  }
  for (const Instruction& instruction : instructions_) {
    const auto position = static_cast<size_t>(instruction.input);
    if (instruction.kind == Kind::kInput &&
        (position >= inputs.size() || inputs[position] != instruction.type)) {
      fail(ErrorKind::kInvalidModel, "a program's input {} is missing or is not {}", position,
           instruction.type);
    }
  }
  return empty() ? inputs.front() : instructions_.back().type;
}

bool Program::fits_float_lanes() const {
  const auto fits = [](const Instruction& value) {
    return is_float32_or_half(value.type) || value.type == ElementType::kBool;
  };
  const auto is_stored_as_byte = [&](const Instruction& value) {
    return &value == &instructions_.back() && value.kind == Kind::kApply &&
           value.function == Function::kCast && bits_of(value.type) == 8 &&
           fits(instructions_[value.arguments[0]]);
  };
  for (const Instruction& instruction : instructions_) {
    if (is_stored_as_byte(instruction)) return true;
    if (instruction.kind != Kind::kInput && !fits(instruction)) return false;
    for (const Register operand : instruction.operands()) {
      const Instruction& source = instructions_[operand];
      // By way of a lane, a tiny float64 would become false, and one cast to half would be rounded twice.
      const bool is_spoiled =
          source.type == ElementType::kFloat64 && instruction.type != ElementType::kFloat32;
      if (!fits(source) && (instruction.function != Function::kCast || is_spoiled)) return false;
    }
  }
  return empty() || fits(instructions_.back());
}

void Program::evaluate(std::span<const TensorView> inputs, const TensorView& output) const {
  if (empty()) return copy_elements(inputs.front().broadcast_to(output.shape), output);
  std::array<TensorView, kMaxInputs> views;
  std::ranges::transform(inputs, views.begin(),
                         [&](const TensorView& view) { return view.broadcast_to(output.shape); });

  std::array<Scalar, kMaxInstructions> registers;
  for_each_index(output.shape, [&](const Extents& index) {
    for (size_t i = 0; i < instructions_.size(); ++i) {
      const Instruction& instruction = instructions_[i];
      const auto [x, y, z] = instruction.arguments;
      switch (instruction.kind) {
        case Kind::kInput: registers[i] = views[instruction.input].get(index); break;
        case Kind::kLiteral: registers[i] = Scalar::real(instruction.literal).cast(instruction.type); break;
        case Kind::kApply:
          registers[i] = ir::apply(instruction.function, {registers[x], registers[y], registers[z]})
                             .cast(instruction.type);
      }
    }
    output.set(index, registers[instructions_.size() - 1]);
  });
}

std::string format_as(const Program& program) {
  if (program.empty()) return "$0";
  const std::span<const Instruction> instructions = program.instructions();
  std::vector<int> uses(instructions.size());
  for (const Instruction& instruction : instructions) {
    for (const Register operand : instruction.operands()) ++uses[operand];
  }

  std::string definitions;
  std::vector<std::string> texts;
  for (const Instruction& instruction : instructions) {
    std::string text;
    if (instruction.kind == Kind::kInput) {
      text = fmt::format("${}", instruction.input);
    } else if (instruction.kind == Kind::kLiteral) {
      text = fmt::format("{}", static_cast<float>(instruction.literal));
    } else {
      std::vector<std::string> operands;
      for (const Register operand : instruction.operands()) operands.push_back(texts[operand]);
      const bool cast = instruction.function == Function::kCast;
      text = fmt::format("{}({})", cast ? name_of(instruction.type) : format_as(instruction.function),
                         fmt::join(operands, ", "));
      if (uses[texts.size()] > 1) {
        const std::string name = fmt::format("t{}", texts.size());
        definitions += fmt::format("{} = {}; ", name, text);
        text = name;
      }
    }
    texts.push_back(std::move(text));
  }
  return definitions + texts.back();
}

}  // namespace tilefuse::ir
