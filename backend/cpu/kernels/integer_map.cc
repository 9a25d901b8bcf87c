// Programs on integers and bools, in lanes of int64. As in a VectorProgram, each instruction goes over a
// whole block, so that interpreting costs little for each element.
#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/native_types.h"
#include "backend/cpu/tiling.h"
#include "ir/ops/elementwise.h"

namespace tilefuse::cpu {
namespace {

using Kind = ir::Instruction::Kind;
using Operands = std::array<const int64_t*, ir::kMaxArity>;

constexpr int64_t kBlock = 512;

void load(const Matrix& from, int64_t rows, int64_t columns, int64_t* to) {
  with_integer_type(from.type, [&]<class T>(T) {
    for (int64_t row = 0; row < rows; ++row) {
      const auto* source = reinterpret_cast<const Stored<T>*>(from.data) + row * from.row_stride;
      for (int64_t column = 0; column < columns; ++column)
        to[row * columns + column] =
            static_cast<T>(source[column * from.column_stride]);  // NOLINT(bugprone-signed-char-misuse)
    }
  });
}

void store(const int64_t* from, int64_t rows, int64_t columns, const Matrix to) {
  with_integer_type(to.type, [=]<class T>(T) {
    for (int64_t row = 0; row < rows; ++row) {
      auto* target = reinterpret_cast<Stored<T>*>(to.data) + row * to.row_stride;
      for (int64_t column = 0; column < columns; ++column)
        target[column * to.column_stride] = static_cast<Stored<T>>(from[row * columns + column]);
    }
  });
}

// Without wrapping to the instruction's type. The rarer functions go by their definitions.
void apply(ir::Function function, const Operands& operands, int64_t count, int64_t* out) {
  const auto [x, y, z] = operands;
  const auto each = [&](const auto& result) {
    for (int64_t i = 0; i < count; ++i) out[i] = static_cast<int64_t>(result(i));
  };
  const auto wrapping = [](int64_t value) { return static_cast<uint64_t>(value); };
  const auto by_definition = [=](int64_t i) {
    return static_cast<int64_t>(
        ir::apply(function, {ir::Scalar::integer(x[i]), ir::Scalar::integer(y[i])}).as_integer());
  };
  switch (function) {
    using enum ir::Function;
    case kCast: return each([=](int64_t i) { return x[i]; });
    case kSelect: return each([=](int64_t i) { return x[i] != 0 ? y[i] : z[i]; });
    case kAdd: return each([=](int64_t i) { return wrapping(x[i]) + wrapping(y[i]); });
    case kSub: return each([=](int64_t i) { return wrapping(x[i]) - wrapping(y[i]); });
    case kMul: return each([=](int64_t i) { return wrapping(x[i]) * wrapping(y[i]); });
    case kNeg: return each([=](int64_t i) { return -wrapping(x[i]); });
    case kAbs: return each([=](int64_t i) { return x[i] < 0 ? -wrapping(x[i]) : wrapping(x[i]); });
    case kSign: return each([=](int64_t i) { return std::clamp<int64_t>(x[i], -1, 1); });
    case kMin: return each([=](int64_t i) { return std::min(x[i], y[i]); });
    case kMax: return each([=](int64_t i) { return std::max(x[i], y[i]); });
    case kEqual: return each([=](int64_t i) { return x[i] == y[i]; });
    case kLess: return each([=](int64_t i) { return x[i] < y[i]; });
    case kLessOrEqual: return each([=](int64_t i) { return x[i] <= y[i]; });
    case kNot: return each([=](int64_t i) { return x[i] ^ 1; });
    case kAnd:
    case kBitAnd: return each([=](int64_t i) { return x[i] & y[i]; });
    case kOr:
    case kBitOr: return each([=](int64_t i) { return x[i] | y[i]; });
    case kXor:
    case kBitXor: return each([=](int64_t i) { return x[i] ^ y[i]; });
    // The ways to round a quotient agree where nothing is negative.
    case kDiv: return each([=](int64_t i) { return x[i] >= 0 && y[i] > 0 ? x[i] / y[i] : by_definition(i); });
    case kMod:
    case kRemainder:
      return each([=](int64_t i) { return x[i] >= 0 && y[i] > 0 ? x[i] % y[i] : by_definition(i); });
    default: return each(by_definition);
  }
}

void wrap(ElementType type, std::span<int64_t> values) {
  if (type == ElementType::kInt64) return;
  with_integer_type(type, [=]<class T>(T) {
    for (int64_t& value : values) value = static_cast<T>(value);  // NOLINT(bugprone-signed-char-misuse)
  });
}

class IntegerMapKernel final : public TiledKernel {
 public:
  IntegerMapKernel(const KernelContext& context, ir::Program program)
      : TiledKernel(context), program_(std::move(program)), views_(1 + context.step.inputs.size()) {}

  void run(const Tile& tile) const override {
    const Grid::Cell cell = grid_[tile.index];
    const Partition columns{cell.columns.size, std::min(kBlock, cell.columns.size)};
    const Partition rows{cell.rows.size, kBlock / columns.piece};
    for (int64_t down = 0; down < rows.count(); ++down) {
      for (int64_t across = 0; across < columns.count(); ++across)
        run_block(cell, rows[down], columns[across], reinterpret_cast<int64_t*>(tile.scratch));
    }
  }

 private:
  void run_block(const Grid::Cell& cell, Range rows, Range columns, int64_t* registers) const {
    const auto part_of = [&](size_t view) {
      return matrix_at(views_[view], cell).at(rows.begin, columns.begin);
    };
    const int64_t count = rows.size * columns.size;
    int64_t* out = registers;
    for (const ir::Instruction& instruction : program_.instructions()) {
      if (instruction.kind == Kind::kInput) {
        load(part_of(1 + instruction.input), rows.size, columns.size, out);
      } else if (instruction.kind == Kind::kLiteral) {
        std::fill_n(out, count, ir::Scalar::real(instruction.literal).cast(instruction.type).as_integer());
      } else {
        const auto [x, y, z] = instruction.arguments;
        apply(instruction.function, {registers + x * kBlock, registers + y * kBlock, registers + z * kBlock},
              count, out);
        // Every other function that gives a bool gives 0 or 1.
        if (instruction.type != ElementType::kBool || instruction.function == ir::Function::kCast)
          wrap(instruction.type, {out, out + count});
      }
      out += kBlock;
    }
    store(out - kBlock, rows.size, columns.size, part_of(0));
  }

  Work divide(const ir::Evaluation& tensors) override {
    views_[0] = tensors.output();
    for (size_t i = 1; i < views_.size(); ++i)
      views_[i] = tensors.inputs[i - 1].broadcast_to(views_[0].shape);
    grid_ = arrange_for_streaming(views_);
    constexpr int64_t kRegisterFloats = kBlock * sizeof(int64_t) / kFloatBytes;
    return {.tiles = {grid_.count()},
            .scratch_floats = std::ssize(program_.instructions()) * kRegisterFloats};
  }

  ir::Program program_;
  std::vector<ir::TensorView> views_;  // The output, then the inputs.
  Grid grid_;
};

}  // namespace

KernelPointer make_integer_map(const KernelContext& context) {
  std::optional<ir::Program> program =
      ir::program_of(context.step.op, context.plan.types_of(context.step.inputs));
  const auto fits = [](const ir::Instruction& instruction) {
    return with_integer_type(instruction.type, [](auto) {});
  };
  if (!program || program->empty() || program->fits_float_lanes() ||
      !std::ranges::all_of(program->instructions(), fits))
    return nullptr;
  return std::make_unique<IntegerMapKernel>(context, std::move(*program));
}

}  // namespace tilefuse::cpu
