#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "ir/function.h"
#include "ir/tensor.h"

namespace tilefuse::ir {

// The position of an instruction in its program, which names its result.
using Register = int;

struct Instruction {
  enum class Kind : uint8_t { kInput, kLiteral, kApply };

  Kind kind;
  ElementType type;
  int input = 0;                                // kInput: which one.
  double literal = 0;                           // kLiteral
  Function function = Function::kCast;          // kApply
  std::array<Register, kMaxArity> arguments{};  // kApply: earlier instructions.

  std::span<const Register> operands() const {
    return std::span(arguments).first(kind == Kind::kApply ? arity(function) : 0);
  }
};

// A straight-line function from one element of each input to one element of the result, which is the
// last instruction's. It is the body of a Map, and the epilogue of the ops that have one: there,
// input 0 is the op's own result, and the empty program passes it on unchanged.
class Program {
 public:
  // Bounds on the work and the scratch memory of one fused step.
  static constexpr size_t kMaxInstructions = 64;
  static constexpr size_t kMaxInputs = 12;

  // One function applied to the inputs in order.
  static Program of(Function function, std::span<const ElementType> inputs, ElementType target);

  Register input(int position, ElementType type);
  Register literal(double value, ElementType type);
  Register apply(Function function, std::span<const Register> operands, ElementType target);
  // Appends `other`, with its inputs replaced by `arguments`.
  Register splice(const Program& other, std::span<const Register> arguments);

  // The program with an earlier register read in place of `skipped`, less what that leaves unused.
  Program bypassing(Register skipped, Register instead) const;

  bool empty() const { return instructions_.empty(); }
  std::span<const Instruction> instructions() const { return instructions_; }

  // Checks the program against its inputs and the limits, and gives the type of the result.
  ElementType infer(std::span<const ElementType> inputs) const;
  // Whether float32 lanes can hold every value: true of floats up to 32 bits and of bools, and of any
  // input that is only cast to one of them. The result may also be a cast of such a value to 8 bits.
  bool fits_float_lanes() const;
  // The inputs are broadcast to the output's shape. Each instruction rounds to its own type.
  void evaluate(std::span<const TensorView> inputs, const TensorView& output) const;

 private:
  Register append(const Instruction& instruction);

  std::vector<Instruction> instructions_;
};

// leaky_relu(add($0, $1), 0.01)
std::string format_as(const Program& program);

}  // namespace tilefuse::ir
