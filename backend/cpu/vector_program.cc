#include "backend/cpu/vector_program.h"

#include <algorithm>

namespace tilefuse::cpu {
namespace {

using Kind = ir::Instruction::Kind;

void apply_scalar(const ir::Instruction& instruction, const std::array<Lanes, ir::kMaxArity>& operands,
                  int64_t rows, int64_t columns, float* out, int64_t out_stride) {
  ir::Arguments arguments;
  const size_t arity = instruction.operands().size();
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      for (size_t i = 0; i < arity; ++i) {
        arguments[i] = ir::Scalar::real(
            operands[i].data[row * operands[i].row_stride + (column & operands[i].column_mask)]);
      }
      out[row * out_stride + column] =
          static_cast<float>(ir::apply(instruction.function, arguments).as_real());
    }
  }
}

// Storing the result does such a cast by itself.
bool ends_in_narrowing(std::span<const ir::Instruction> all) {
  if (all.empty()) return false;
  const ir::Instruction& last = all.back();
  return last.kind == Kind::kApply && last.function == ir::Function::kCast && bits_of(last.type) == 8 &&
         last.type != ElementType::kBool && last.arguments[0] == std::ssize(all) - 2;
}

}  // namespace

VectorProgram::VectorProgram(const ir::Program& program, const InstructionSet& simd) : simd_(simd) {
  for (const ir::Instruction& instruction : program.instructions()) operations_.push_back({instruction});
  if (program.empty()) operations_.push_back({{.kind = Kind::kInput, .type = ElementType::kFloat32}});
  if (ends_in_narrowing(program.instructions())) operations_.pop_back();

  std::vector<size_t> last_reader(operations_.size());
  for (size_t i = 0; i < operations_.size(); ++i) {
    for (const ir::Register operand : operations_[i].instruction.operands()) last_reader[operand] = i;
  }

  // Buffers are reused to keep the block in L1, but never by an operand's own reader: a repeated
  // row or panel must outlast the writes.
  std::vector<int64_t> free_buffers;
  for (size_t i = 0; i < operations_.size(); ++i) {
    auto& [instruction, loop, buffer, literal] = operations_[i];
    if (free_buffers.empty()) free_buffers.push_back(buffer_count_++);
    buffer = free_buffers.back();
    free_buffers.pop_back();
    for (const ir::Register operand : instruction.operands()) {
      const int64_t spent = operations_[operand].buffer;
      if (last_reader[operand] == i && !std::ranges::contains(free_buffers, spent))
        free_buffers.push_back(spent);
    }
    if (instruction.kind == Kind::kApply) loop = simd.find_loop(instruction.function, instruction.type);
    literal.fill(static_cast<float>(ir::Scalar::real(instruction.literal).cast(instruction.type).as_real()));
  }
}

void VectorProgram::run(const ProgramInputs& inputs, int64_t rows, int64_t columns, const Matrix& output,
                        float* scratch) const {
  for (int64_t column = 0, width = 0; column < columns; column += width) {
    // Whole panels are read and written in place. A ragged end is a block of its own, and goes by copy.
    const int64_t remaining = columns - column;
    width = remaining < kPanel ? remaining : std::min(kBlock, remaining / kPanel * kPanel);
    const int64_t height = kBlock / padded(width);
    for (int64_t row = 0; row < rows; row += height) {
      run_block(inputs, {row, std::min(height, rows - row)}, {column, width}, output.at(row, column),
                scratch);
    }
  }
}

Lanes VectorProgram::fetch(const Matrix& input, int64_t rows, int64_t columns, float* buffer) const {
  if (input.has_float_rows() && columns % kPanel == 0) return Lanes::of(input.floats(), input.row_stride);
  const bool repeats_row = input.row_stride == 0;
  const bool repeats_column = input.column_stride == 0;
  const int64_t stride = repeats_column ? kPanel : padded(columns);
  simd_.load(input, repeats_row ? 1 : rows, repeats_column ? kPanel : columns, buffer, stride);
  return {buffer, repeats_row ? 0 : stride, repeats_column ? 0 : Lanes::kAllColumns};
}

void VectorProgram::run_block(const ProgramInputs& inputs, Range rows, Range columns, const Matrix& output,
                              float* scratch) const {
  const int64_t width = padded(columns.size);
  const bool writes_in_place = output.has_float_rows() && width == columns.size;
  std::array<Lanes, ir::Program::kMaxInstructions> registers;

  for (size_t i = 0; i < operations_.size(); ++i) {
    const auto& [instruction, loop, buffer, literal] = operations_[i];
    float* target = scratch + buffer * kBlock;
    if (instruction.kind == Kind::kLiteral) {
      registers[i] = {literal.data(), 0, 0};
    } else if (instruction.kind == Kind::kInput) {
      registers[i] =
          fetch(inputs[instruction.input].at(rows.begin, columns.begin), rows.size, columns.size, target);
    } else {
      const bool is_final = writes_in_place && i + 1 == operations_.size();
      const int64_t stride = is_final ? output.row_stride : width;
      if (is_final) target = output.floats();
      const auto [x, y, z] = instruction.arguments;

      if (loop) {
        loop(registers[x], registers[y], registers[z], rows.size, width, target, stride);
      } else {
        apply_scalar(instruction, {registers[x], registers[y], registers[z]}, rows.size, columns.size, target,
                     stride);
      }
      if (is_final) return;
      registers[i] = Lanes::of(target, stride);
    }
  }

  // A repeated panel, as from a literal, is stored once for each panel of the output.
  const Lanes& result = registers[operations_.size() - 1];
  const int64_t step = result.column_mask == 0 ? kPanel : columns.size;
  for (int64_t column = 0; column < columns.size; column += step) {
    simd_.store(result.data, result.row_stride, rows.size, std::min(step, columns.size - column),
                output.at(0, column));
  }
}

}  // namespace tilefuse::cpu
