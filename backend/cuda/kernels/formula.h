// An ir::Program of common functions in float lanes, as a kernel runs it. A GPU's registers cannot be
// indexed, so it is a machine with one accumulator, whose every step is decoded once for several lanes.
#pragma once

#include "backend/cuda/kernels/access.h"
#include "backend/cuda/kernels/functions.h"

namespace tilefuse::cuda {

struct Operation {
  enum class Action : uint8_t {
    kTake,          // The operand.
    kApply,         // function(accumulator, operand)
    kApplySwapped,  // function(operand, accumulator)
    kHold,          // Keeps the operand for the next kSelect.
    kSelect,        // accumulator ? operand : what is held
    kKeep,          // Stores the accumulator in a temporary.
    kToFloat16,
    kToBfloat16,
    kToBool,
  };
  enum class Source : uint8_t { kAccumulator, kLiteral, kInput, kTemporary };

  Action action;
  Source source;
  uint8_t index;  // Of the input or the temporary.
  Function function;
  float literal;
};

inline constexpr int kMaxInputs = 12;

// The tensors of an elementwise program, on common axes.
struct Operands {
  RowAxes axes;
  int64_t columns;
  Access output;
  Access inputs[kMaxInputs];
};

struct Code {
  static constexpr int kMaxOperations = 48;
  static constexpr int kTemporaries = 6;

  int length;
  Operation operations[kMaxOperations];
};

struct Formula : Operands {
  Code code;

  template <int kCount>
  HOST_DEVICE Lanes<kCount> load(int input, const Strip& strip) const {
    return inputs[input].load<kCount>(inputs[input].offset(axes, strip.row, strip.column), strip.count);
  }

  // The accumulator starts as `x`, the first input: in an epilogue, the op's own result.
  template <int kCount>
  HOST_DEVICE Lanes<kCount> evaluate(Lanes<kCount> x, const Strip& strip) const {
    return evaluate_with(x, [&](int input) { return load<kCount>(input, strip); });
  }

  // The same, where `read` gives the lanes of any other input.
  template <int kCount, class Read>
  HOST_DEVICE Lanes<kCount> evaluate_with(Lanes<kCount> x, const Read& read) const {
    using enum Operation::Action;
    using enum Operation::Source;
    Lanes<kCount> temporaries[Code::kTemporaries + 1];
    Lanes<kCount>& held = temporaries[Code::kTemporaries];
    NO_UNROLL for (int position = 0; position < code.length; ++position) {
      const Operation operation = code.operations[position];
      Lanes<kCount> y = x;
      const auto each = [&](const auto& function) {
        UNROLL for (int i = 0; i < kCount; ++i) x[i] = function(x[i], y[i]);
      };
      if (operation.source == kInput) {
        y = read(operation.index);
      } else if (operation.source == kLiteral) {
        UNROLL for (float& lane : y.values) lane = operation.literal;
      } else if (operation.source == kTemporary) {
        y = temporaries[operation.index];
      }
      switch (operation.action) {
        case kTake: x = y; break;
        case kHold: held = y; break;
        case kKeep: temporaries[operation.index] = x; break;
        case kSelect: UNROLL for (int i = 0; i < kCount; ++i) x[i] = x[i] != 0 ? y[i] : held[i]; break;
        case kToFloat16: each([](float value, float) { return Float16::rounded(value); }); break;
        case kToBfloat16: each([](float value, float) { return Bfloat16::rounded(value); }); break;
        case kToBool: each([](float value, float) { return value != 0 ? 1.0F : 0.0F; }); break;
        case kApplySwapped: swap(x, y); [[fallthrough]];
        case kApply: with_common_function<float>(operation.function, each);
      }
    }
    return x;
  }

  HOST_DEVICE void finish(const Lanes<kLanes>& own, const Strip& strip) const {
    output.store(output.offset(axes, strip.row, strip.column), strip.count, evaluate(own, strip));
  }

 private:
  template <class T>
  static HOST_DEVICE void swap(T& a, T& b) {
    const T first = a;
    a = b;
    b = first;
  }
};

}  // namespace tilefuse::cuda
