#include "backend/cuda/kernels/elementwise.h"

#include <algorithm>

#include "backend/cuda/steps/lowering.h"
#include "backend/cuda/steps/packing.h"
#include "backend/cuda/steps/steps.h"
#include "backend/cuda/steps/views.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/quantized.h"
#include "ir/ops/rotary.h"

namespace tilefuse::cuda {
namespace {

static_assert(MapScalars::kMaxInstructions == ir::Program::kMaxInstructions);

MapScalars::Instruction translated(const ir::Instruction& source) {
  using Kind = MapScalars::Instruction::Kind;
  MapScalars::Instruction instruction{
      .format = format_of(source.type), .kind = Kind::kApply, .function = source.function};
  std::ranges::copy(source.operands(), instruction.arguments);
  if (source.kind == ir::Instruction::Kind::kInput) {
    instruction.kind = Kind::kInput;
    instruction.arguments[0] = source.input;
  } else if (source.kind == ir::Instruction::Kind::kLiteral) {
    instruction.kind = Kind::kLiteral;
    ir::Scalar::real(source.literal).store(source.type, reinterpret_cast<std::byte*>(&instruction.literal));
  }
  return instruction;
}

// The output's rows are those of the table that the indices name.
template <class Table>
void look_up(Encoder& encoder, const Table& table, int64_t table_rows, const ir::TensorView& output) {
  const ir::TensorView indices = encoder.input(1);
  Views views{output, with_axis(indices, indices.rank())};
  merge_rows(views);
  encoder.launch(Decode<Table>{views[0].count(), views[0].shape.back(), table, row_axes_of(views[0]),
                               access_of(views[0]), access_of(views[1]), table_rows, encoder.faults()});
}

}  // namespace

void map(Encoder& encoder, const ir::Program& program, std::span<const ir::TensorView> inputs,
         const ir::TensorView& output) {
  if (output.count() == 0) return;
  if (program.empty()) return copy(encoder, inputs.front().broadcast_to(output.shape), output);
  Views views{output};
  for (const ir::TensorView& input : inputs) views.push_back(input.broadcast_to(output.shape));
  merge_elements(views);
  const Operands operands = operands_of(views);
  if (const std::optional<Code> code = lower(program))
    return encoder.launch(
        MapLanes{row_count(views[0]) * Strip::per_row(operands.columns), {operands, *code}});

  MapScalars kernel{.count = output.count(),
                    .operands = operands,
                    .length = static_cast<int>(program.instructions().size()),
                    .faults = encoder.faults()};
  std::ranges::transform(program.instructions(), kernel.instructions, translated);
  encoder.launch(kernel);
}

void encode_map(Encoder& encoder) {
  map(encoder, ir::program_of(encoder.step().op, encoder.input_types()).value(), encoder.inputs(),
      encoder.output());
}

void dequantize(Encoder& encoder, const ir::Encoding& encoding,
                const ir::QuantizedTensor<ir::TensorView>& parts, const ir::TensorView& output) {
  Views views{output.rank() == 0 ? with_axis(output, 0) : output};
  merge_rows(views);
  encoder.launch(Decode<Coded>{output.count(), views[0].shape.back(), coded_of(encoding, parts),
                               row_axes_of(views[0]), access_of(views[0])});
}

ir::TensorView values_of(Encoder& encoder, const ir::Encoding& encoding,
                         const ir::QuantizedTensor<ir::TensorView>& parts) {
  if (!encoding.has_scale) return parts.codes;
  const ir::TensorView values = encoder.scratch(encoding.decoded, parts.codes.shape);
  dequantize(encoder, encoding, parts, values);
  return values;
}

void encode_dequantize(Encoder& encoder) {
  const auto& op = *encoder.step().op.as<ir::Dequantize>();
  const Views inputs = encoder.inputs();
  dequantize(encoder, op.encoding, op.operand<ir::TensorView>(inputs), encoder.output());
}

void encode_lookup(Encoder& encoder) {
  const auto& op = *encoder.step().op.as<ir::Lookup>();
  const ir::Axes positions = ir::all_axes(encoder.step().inputs.size());
  const Weights table(encoder, op.encoding, op.table<int64_t>(positions));
  // The head that it is tied to has packed it just so. But packed E4M3 does not tell which weight is NaN.
  const bool is_shared =
      table.is_constant() && encoder.tensors().inputs[0].type != ElementType::kFloat8E4m3fn;
  const std::optional<Packed> packed = is_shared ? table.pack(encoder.output().type) : std::nullopt;
  const ir::TensorView rows =
      op.rotated ? encoder.scratch(encoder.output().type, encoder.output().shape) : encoder.output();
  packed ? look_up(encoder, *packed, table.columns(), rows)
         : look_up(encoder, table.transposed(), table.columns(), rows);
  if (op.rotated) rotate(encoder, {}, {rows}, encoder.output());
}

void encode_rotary(Encoder& encoder) {
  Views views{encoder.output()};
  for (const ir::TensorView& input : encoder.inputs())
    views.push_back(ir::broadcast_rows(input, encoder.output().shape));
  merge_rows(views);
  encoder.launch(Rotate{views[0].count(), views[0].shape.back(), views[2].shape.back(),
                        encoder.step().op.as<ir::Rotary>()->interleaved, row_axes_of(views[0]),
                        access_of(views[1]), access_of(views[2]), access_of(views[3]), access_of(views[0])});
}

}  // namespace tilefuse::cuda
