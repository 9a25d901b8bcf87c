// Kernels that compute each element by itself.
#pragma once

#include "backend/cuda/kernels/coded.h"
#include "backend/cuda/kernels/fault.h"
#include "backend/cuda/kernels/formula.h"

namespace tilefuse::cuda {

// The accumulator starts as the first input.
struct MapLanes {
  static constexpr int kResidentBlocks = 5;
  int64_t count;  // Of strips.
  Formula formula;

  HOST_DEVICE void operator()(int64_t item) const {
    const Strip strip = Strip::numbered(item, formula.columns);
    formula.finish(formula.load<kLanes>(0, strip), strip);
  }
};

// Any program at all, as the IR defines it: in double or 128-bit integers, and rounded after each
// instruction.
struct MapScalars {
  static constexpr int kMaxInstructions = 64;

  struct Instruction {
    enum class Kind : uint8_t { kInput, kLiteral, kApply };

    uint64_t literal;  // Its code.
    Format format;
    Kind kind;
    Function function;
    uint8_t arguments[3];  // Or the input.
  };

  int64_t count;
  Operands operands;
  int length;
  Instruction instructions[kMaxInstructions];
  FaultReporter faults;

  HOST_DEVICE void operator()(int64_t item) const {
    const int64_t row = item / operands.columns;
    const int64_t column = item % operands.columns;
    uint64_t codes[kMaxInstructions];
    for (int i = 0; i < length; ++i) {
      const Instruction& instruction = instructions[i];
      if (instruction.kind == Instruction::Kind::kInput) {
        const Access& input = operands.inputs[instruction.arguments[0]];
        codes[i] = input.code(input.offset(operands.axes, row, column));
      } else {
        codes[i] = instruction.kind == Instruction::Kind::kLiteral ? instruction.literal
                                                                   : result_of(instruction, codes);
      }
    }
    operands.output.set_code(operands.output.offset(operands.axes, row, column), codes[length - 1]);
  }

 private:
  HOST_DEVICE uint64_t result_of(const Instruction& instruction, const uint64_t* codes) const {
    const auto [first, second, third] = instruction.arguments;
    const Function function = instruction.function;
    const Format format = instructions[first].format;
    if (function == Function::kSelect) return codes[codes[first] != 0 ? second : third];
    if (format.is_real()) {
      const auto x = format.real_of<double>(codes[first]);
      return instruction.format.code_of(
          function == Function::kCast ? x : apply(function, x, format.real_of<double>(codes[second])));
    }
    const Integer x = format.integer_of(codes[first]);
    const Integer y = format.integer_of(codes[second]);
    if (!divides(function) || y != 0)
      return instruction.format.code_of(function == Function::kCast ? x : apply(function, x, y));
    faults.report({Fault::Kind::kDivisionByZero});
    return 0;
  }
};

// The values of an operand, or with `indices` only those of the rows that they name.
template <class Table>
struct Decode {
  int64_t count;
  int64_t columns;
  Table table;
  RowAxes axes;
  Access output;
  Access indices;
  int64_t table_rows;
  FaultReporter faults;

  HOST_DEVICE void operator()(int64_t item) const {
    const int64_t row = item / columns;
    const int64_t column = item % columns;
    const int64_t source =
        indices.data ? faults.resolve(indices.integer(indices.offset(axes, row)), table_rows) : row;
    const double value = indices.data && table_rows == 0 ? 0 : table.value(table.locate(source), column);
    output.set_code(output.offset(axes, row, column), output.format.code_of(value));
  }
};

struct Rotate {
  int64_t count;
  int64_t columns;
  int64_t turned;
  bool interleaved;
  RowAxes axes;
  Access x;
  Access cos;
  Access sin;
  Access output;

  HOST_DEVICE void operator()(int64_t item) const {
    const int64_t row = item / columns;
    const int64_t column = item % columns;
    const auto get = [&](const Access& from, int64_t where) {
      return from.get(from.offset(axes, row, where));
    };
    float value = get(x, column);
    if (column < turned) {
      const bool is_first = interleaved ? column % 2 == 0 : column < turned / 2;
      const int64_t distance = interleaved ? 1 : turned / 2;
      const float partner = is_first ? -get(x, column + distance) : get(x, column - distance);
      value = value * get(cos, column) + partner * get(sin, column);
    }
    output.set(output.offset(axes, row, column), value);
  }
};

// The reduction of dense arrays, one from each rank, as ir::AllReduce defines it.
struct Combine {
  int64_t count;
  Elements parts;  // One after another, but for the rank's own.
  Elements own;    // It gets the result.
  int rank;
  int ranks;
  Function function;

  HOST_DEVICE void operator()(int64_t item) const {
    const Format format = own.format;
    const auto code = [&](int of) { return of == rank ? own.code(item) : parts.code(of * count + item); };
    if (format.is_real()) {
      auto total = format.real_of<float>(code(0));
      with_common_function<float>(function, [&](const auto& combine) {
        NO_UNROLL for (int next = 1; next < ranks; ++next) total =
            combine(total, format.real_of<float>(code(next)));
      });
      return own.set(item, total);
    }
    uint64_t total = code(0);
    for (int next = 1; next < ranks; ++next)
      total = format.code_of(apply(function, format.integer_of(total), format.integer_of(code(next))));
    own.set_code(item, total);
  }
};

// A product for which there is nothing better than a loop: of integers, of doubles, or with a stack of
// matrices that cannot be packed.
struct PlainProduct {
  int64_t count;
  int64_t columns;
  int64_t depth;
  int64_t b_depth_step;
  RowAxes axes;
  Access a;
  Access b;  // Its stride along the result's rows is 0.
  Elements output;
  Access indices;  // If b is a stack, they pick its matrices.
  int64_t matrices;
  int64_t matrix_step;
  FaultReporter faults;

  HOST_DEVICE void operator()(int64_t item) const {
    const int64_t row = item / columns;
    const int64_t matrix =
        indices.data ? faults.resolve(indices.integer(indices.offset(axes, row)), matrices) : 0;
    if (indices.data && matrices == 0) return;
    const int64_t left = a.offset(axes, row);
    const int64_t right = b.offset(axes, row, item % columns) + matrix * matrix_step;
    const Format format = a.format;
    double real = 0;
    uint64_t integer = 0;
    for (int64_t k = 0; k < depth; ++k) {
      const uint64_t x = a.code(left + k * a.step);
      const uint64_t y = b.code(right + k * b_depth_step);
      if (format.is_real()) real += format.real_of<double>(x) * format.real_of<double>(y);
      integer += x * y;
    }
    output.set_code(item, format.is_real() ? format.code_of(real) : integer);
  }
};

}  // namespace tilefuse::cuda
