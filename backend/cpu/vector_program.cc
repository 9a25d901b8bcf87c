#include "backend/cpu/vector_program.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace tilefuse::cpu {
namespace {

using ir::Function;
using ir::Register;
using Code = ChainStep::Code;
using Kind = ir::Instruction::Kind;

// The step that applies a function to the accumulator, which holds the operand at this position.
std::optional<Code> code_of(Function function, size_t held) {
  switch (function) {
    case Function::kAdd: return Code::kAdd;
    case Function::kMul: return Code::kMul;
    case Function::kSub: return held == 0 ? Code::kSub : Code::kSubFrom;
    case Function::kDiv: return held == 0 ? Code::kDiv : Code::kDivInto;
    default: break;
  }
  if (held != 0) return std::nullopt;  // Even for Min and Max, the order decides the sign of a zero.
  switch (function) {
    case Function::kMin: return Code::kMin;
    case Function::kMax: return Code::kMax;
    case Function::kLeakyRelu: return Code::kLeakyRelu;
    case Function::kRound: return Code::kRound;
    default: return std::nullopt;
  }
}

// A lane holds any value that a cast to float32 gives, and storing the result casts it to 8 bits.
bool changes_no_lane(const ir::Instruction& instruction) {
  return instruction.kind == Kind::kApply && instruction.function == Function::kCast &&
         bits_of(instruction.type) != 16 && instruction.type != ElementType::kBool;
}

// Makes one step of what ends a QuantizeLinear: round, add the zero point, clamp and store.
void fuse_quantizing(std::vector<ChainStep>& steps) {
  const auto is_small_integer = [](float number) {
    return std::abs(number) <= 256 && std::trunc(number) == number;
  };
  if (steps.size() < 4) return;
  const ChainStep& clamp = steps[steps.size() - 2];
  const ChainStep& shift = steps[steps.size() - 3];
  const bool has_zero = shift.code == Code::kAdd && shift.operand == ChainStep::kLiteral;
  const float zero = has_zero ? shift.literal : 0;
  const size_t first = steps.size() - (has_zero ? 4 : 3);
  if (steps[first].code != Code::kRound || clamp.code != Code::kClamp ||
      !std::ranges::all_of(std::array{zero, clamp.low, clamp.high}, is_small_integer))
    return;
  steps[first] = {Code::kStoreCodes, steps.back().operand, zero, clamp.low - zero, clamp.high - zero};
  steps.resize(first + 1);
}

ChainOperand operand_of(const Matrix& matrix) {
  const int64_t bytes = matrix.element_bits / 8;
  return {matrix.data, matrix.row_stride * bytes, matrix.column_stride * bytes, matrix.type, false};
}

void apply_scalar(Function function, const std::array<Lanes, ir::kMaxArity>& operands, int64_t rows,
                  int64_t columns, float* out, int64_t out_stride) {
  ir::Arguments arguments;
  const size_t arity = ir::arity(function);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      for (size_t i = 0; i < arity; ++i) {
        arguments[i] = ir::Scalar::real(
            operands[i].data[row * operands[i].row_stride + (column & operands[i].column_mask)]);
      }
      out[row * out_stride + column] = static_cast<float>(ir::apply(function, arguments).as_real());
    }
  }
}

}  // namespace

// Groups the instructions into stages, and gives a slot to each result that the accumulator cannot hand on.
class VectorProgram::Compiler {
 public:
  Compiler(const ir::Program& program, VectorProgram& target) : target_(target) {
    read(program);
    plan_accumulator();
    target_.accesses_.resize(target_.slot_count_);
    for (const Register one : computed_) emit(one);
    if (computed_.empty() || computed_.back() != result_) {
      add_step(Code::kLoad, result_);
      store_to(kOutput);
    }
    const ElementType result = program.empty() ? ElementType::kFloat32 : program.instructions().back().type;
    Chain* last = std::get_if<Chain>(&target_.stages_.back());
    if (last && (result == ElementType::kInt8 || result == ElementType::kUint8)) fuse_quantizing(*last);
  }

 private:
  struct Value {
    ir::Instruction instruction;
    std::optional<size_t> held{};  // Which of its operands the accumulator holds already.
    int reads_from_memory = 0;
    int slot = ChainStep::kLiteral;
  };

  void read(const ir::Program& program) {
    target_.slot_count_ = 2;
    if (program.empty())
      values_.push_back({.instruction = {.kind = Kind::kInput, .type = ElementType::kFloat32}, .slot = 1});
    std::vector<Register> same_as;
    for (ir::Instruction instruction : program.instructions()) {
      const auto own = static_cast<Register>(values_.size());
      for (size_t i = 0; i < instruction.operands().size(); ++i)
        instruction.arguments[i] = same_as[instruction.arguments[i]];
      result_ = same_as.emplace_back(changes_no_lane(instruction) ? instruction.arguments[0] : own);
      Value& value = values_.emplace_back(instruction);
      if (instruction.kind == Kind::kApply && result_ == own) computed_.push_back(own);
      if (instruction.kind == Kind::kInput) value.slot = 1 + instruction.input;
      target_.slot_count_ = std::max(target_.slot_count_, value.slot + 1);
    }
  }

  void plan_accumulator() {
    std::optional<Register> accumulator;
    for (const Register one : computed_) {
      Value& value = values_[one];
      const std::span<const Register> operands = value.instruction.operands();
      for (size_t i = 0; i < operands.size(); ++i) {
        if (!value.held && operands[i] == accumulator && code_of(value.instruction.function, i)) {
          value.held = i;
        } else {
          ++values_[operands[i]].reads_from_memory;
        }
      }
      accumulator = code_of(value.instruction.function, 0) ? std::optional(one) : std::nullopt;
    }
    if (computed_.empty() || computed_.back() != result_) ++values_[result_].reads_from_memory;
  }

  void emit(Register one) {
    const auto& [instruction, held, reads, slot] = values_[one];
    const std::optional<Code> code = code_of(instruction.function, held.value_or(0));
    if (!code) return emit_call(one);
    if (!held) add_step(Code::kLoad, instruction.arguments[0]);
    if (code == Code::kRound) {
      chain().push_back({*code});
    } else {
      add_step(*code, instruction.arguments[1 - held.value_or(0)]);
    }
    if (reads > 0 || is_final(one)) store_to(take_slot(one));
  }

  void emit_call(Register one) {
    const ir::Instruction& instruction = values_[one].instruction;
    Call call{instruction.function, target_.simd_.find_loop(instruction.function, instruction.type)};
    for (size_t i = 0; i < instruction.operands().size(); ++i) {
      call.operands[i] = use(instruction.arguments[i], Access::kWholePanels);
      call.literals[i].fill(literal_of(instruction.arguments[i]));
    }
    call.result = take_slot(one);
    require(call.result, Access::kWholePanels);
    target_.stages_.emplace_back(call);
  }

  Chain& chain() {
    auto& stages = target_.stages_;
    if (stages.empty() || !std::holds_alternative<Chain>(stages.back())) stages.emplace_back(Chain());
    return std::get<Chain>(stages.back());
  }

  void add_step(Code code, Register operand) {
    ChainStep step{code, use(operand, code == Code::kLoad ? Access::kCodesOrFloats : Access::kFloats),
                   literal_of(operand)};
    Chain& steps = chain();
    if (step.operand != ChainStep::kLiteral || std::isnan(step.literal) ||
        (code != Code::kMin && code != Code::kMax))
      return steps.push_back(step);
    if (code == Code::kMax) return steps.push_back({.code = Code::kClamp, .low = step.literal});
    if (steps.back().code != Code::kClamp) steps.push_back({Code::kClamp});
    steps.back().high = std::min(steps.back().high, step.literal);
  }

  void store_to(int slot) {
    require(slot, Access::kCodesOrFloats);
    chain().push_back({Code::kStore, slot});
  }

  float literal_of(Register one) const {
    const ir::Instruction& instruction = values_[one].instruction;
    if (instruction.kind != Kind::kLiteral) return 0;
    return static_cast<float>(ir::Scalar::real(instruction.literal).cast(instruction.type).as_real());
  }

  void require(int slot, Access access) {
    std::vector<Access>& accesses = target_.accesses_;
    if (slot >= 0 && slot < std::ssize(accesses)) accesses[slot] = std::max(accesses[slot], access);
  }

  // Slots are reused, to keep the block in L1.
  int use(Register one, Access access) {
    Value& value = values_[one];
    require(value.slot, access);
    if (--value.reads_from_memory == 0 && value.instruction.kind == Kind::kApply)
      free_slots_.push_back(value.slot);
    return value.slot;
  }

  bool is_final(Register one) const { return one == result_ && one == computed_.back(); }

  int take_slot(Register one) {
    if (is_final(one)) return kOutput;
    if (free_slots_.empty()) free_slots_.push_back(target_.slot_count_++);
    values_[one].slot = free_slots_.back();
    free_slots_.pop_back();
    return values_[one].slot;
  }

  VectorProgram& target_;
  std::vector<Value> values_;
  std::vector<Register> computed_;
  Register result_ = 0;
  std::vector<int> free_slots_;
};

VectorProgram::VectorProgram(const ir::Program& program, const InstructionSet& simd) : simd_(simd) {
  Compiler(program, *this);
}

void VectorProgram::run(const ProgramInputs& inputs, int64_t rows, int64_t columns, const Matrix& output,
                        float* scratch) const {
  if (run_whole(inputs, rows, columns, output, scratch)) return;
  constexpr int64_t kChainRows = 4;
  // Where whole panels are needed, a ragged end is a block of its own, so that only it goes by copy.
  const bool needs_panels = std::ranges::contains(accesses_, Access::kWholePanels) && columns > 2 * kPanel;
  for (int64_t column = 0, width = 0; column < columns; column += width) {
    width = std::min(kBlock, columns - column);
    if (needs_panels && width > kPanel) width -= width % kPanel;
    int64_t height = kBlock / padded(width);
    if (height > kChainRows) height -= height % kChainRows;
    for (int64_t row = 0; row < rows; row += height) {
      run_block(inputs, {row, std::min(height, rows - row)}, {column, width}, output.at(row, column),
                scratch);
    }
  }
}

// One chain whose operands all suit it needs no blocks.
bool VectorProgram::run_whole(const ProgramInputs& inputs, int64_t rows, int64_t columns,
                              const Matrix& output, float* scratch) const {
  const Chain* chain = std::get_if<Chain>(&stages_.front());
  if (!chain || stages_.size() > 1 || !can_use(kOutput, output, columns)) return false;
  Slots slots;
  slots[kOutput] = operand_of(output);
  const int64_t first_local = std::ssize(accesses_);
  for (int slot = 1; slot < first_local; ++slot) {
    if (accesses_[slot] == Access::kNone) continue;
    const Matrix& input = inputs[slot - 1];
    const bool is_usable = can_use(slot, input, columns);
    if (!is_usable && (input.row_stride != 0 || input.column_stride != 0)) return false;
    slots[slot] = is_usable ? operand_of(input) : fetch(input, rows, columns, scratch + slot * kBlock);
  }
  for (int64_t slot = first_local; slot < slot_count_; ++slot)
    slots[slot] = {reinterpret_cast<std::byte*>(scratch + slot * kBlock), 0, 0, ElementType::kFloat32, true};
  simd_.run_chain(*chain, slots.data(), rows, columns);
  return true;
}

bool VectorProgram::can_use(int slot, const Matrix& matrix, int64_t columns) const {
  if (matrix.has_float_rows()) return accesses_[slot] != Access::kWholePanels || columns % kPanel == 0;
  return accesses_[slot] == Access::kCodesOrFloats && matrix.column_stride == 1 &&
         (matrix.type == ElementType::kInt8 || matrix.type == ElementType::kUint8);
}

ChainOperand VectorProgram::fetch(const Matrix& input, int64_t rows, int64_t columns, float* buffer) const {
  const bool repeats_row = input.row_stride == 0;
  const bool repeats_column = input.column_stride == 0;
  const int64_t stride =
      repeats_column ? std::min(padded(columns), ChainOperand::kRepeated) : padded(columns);
  simd_.load(input, repeats_row ? 1 : rows, repeats_column ? stride : columns, buffer, stride);
  Matrix fetched = Matrix::of_floats(buffer, repeats_row ? 0 : stride);
  fetched.column_stride = repeats_column ? 0 : 1;
  return operand_of(fetched);
}

void VectorProgram::call(const Call& call, const Slots& slots, int64_t rows, int64_t columns) {
  std::array<Lanes, ir::kMaxArity> operands;
  for (size_t i = 0; i < operands.size(); ++i) {
    operands[i] = {call.literals[i].data(), 0, 0};
    if (call.operands[i] <= kOutput) continue;
    const auto& operand = slots[call.operands[i]];
    operands[i] = {reinterpret_cast<float*>(operand.data), operand.row_stride / kFloatBytes,
                   operand.column_stride == 0 ? 0 : Lanes::kAllColumns};
  }
  auto* out = reinterpret_cast<float*>(slots[call.result].data);
  const int64_t stride = slots[call.result].row_stride / kFloatBytes;
  call.loop ? call.loop(operands[0], operands[1], operands[2], rows, padded(columns), out, stride)
            : apply_scalar(call.function, operands, rows, columns, out, stride);
}

void VectorProgram::run_block(const ProgramInputs& inputs, Range rows, Range columns, const Matrix& output,
                              float* scratch) const {
  const int64_t width = padded(columns.size);
  const auto buffer_of = [&](int slot) { return Matrix::of_floats(scratch + slot * kBlock, width); };
  const bool writes_in_place = can_use(kOutput, output, columns.size);
  Slots slots;
  slots[kOutput] = operand_of(writes_in_place ? output : buffer_of(kOutput));
  for (int slot = 1; slot < slot_count_; ++slot) {
    if (slot >= std::ssize(accesses_)) {
      slots[slot] = operand_of(buffer_of(slot));
    } else if (accesses_[slot] != Access::kNone) {
      const Matrix input = inputs[slot - 1].at(rows.begin, columns.begin);
      slots[slot] = can_use(slot, input, columns.size)
                        ? operand_of(input)
                        : fetch(input, rows.size, columns.size, buffer_of(slot).floats());
    }
  }
  for (const std::variant<Chain, Call>& stage : stages_) {
    if (const Chain* chain = std::get_if<Chain>(&stage)) {
      simd_.run_chain(*chain, slots.data(), rows.size, columns.size);
    } else {
      call(std::get<Call>(stage), slots, rows.size, columns.size);
    }
  }
  if (!writes_in_place) simd_.store(scratch, width, rows.size, columns.size, output);
}

}  // namespace tilefuse::cpu
