#include "backend/cpu/conv/forms.h"

#include <bit>

#include "backend/cpu/image/image.h"

namespace tilefuse::cpu {
namespace {

using enum ElementType;

// Binding goes through every tap for every residue.
bool is_quick_to_bind(const ir::Conv& op) {
  constexpr int64_t kMostPairs = 1 << 22;
  int64_t pairs = 1;
  for (size_t axis = 0; axis < op.window.size() && pairs <= kMostPairs; ++axis)
    pairs *= op.window[axis] * (op.transposed ? op.strides[axis] : 1);
  return pairs <= kMostPairs;
}

// Bytes, less one zero point for the input and at most one for each column of the weight.
bool multiplies_codes(const ir::Conv& op, std::span<const ir::Type> inputs) {
  const auto are_centred_bytes = [](const ir::Encoding& encoding,
                                    const ir::QuantizedTensor<ir::Type>& parts) {
    const ElementType codes = parts.codes.element;
    return encoding.has_scale && encoding.decoded == kInt32 && (codes == kInt8 || codes == kUint8) &&
           (!encoding.has_zero_point || parts.zero_point.element == codes);
  };
  return are_centred_bytes(op.a, op.left(inputs)) && are_centred_bytes(op.b, op.right(inputs)) &&
         op.a.block[1] == ir::Encoding::kWhole && op.b.block[0] == ir::Encoding::kWhole &&
         op.prologue.empty() && !op.transposed;
}

}  // namespace

// A VectorProgram converts its inputs as it reads them, so declaring them as float32 saves the casts.
ir::Program input_program(const ir::Conv& op) {
  using enum ir::Function;
  const ir::Encoding& encoding = op.a;
  if (!encoding.has_scale) return op.prologue;
  ir::Program program;
  std::vector<ir::Register> inputs;
  while (inputs.size() <= encoding.parameter_count())
    inputs.push_back(program.input(static_cast<int>(inputs.size()), kFloat32));

  auto [value, scale, zero_point, outer_scale] =
      encoding.parts<ir::Register>(inputs[0], std::span(inputs).subspan(1));
  if (encoding.has_zero_point) value = program.apply(kSub, std::array{value, zero_point}, kFloat32);
  if (encoding.decoded == kInt32)
    return encoding.has_zero_point ? program : ir::Program();  // Its scale is 1.
  if (encoding.has_outer_scale) scale = program.apply(kMul, std::array{scale, outer_scale}, kFloat32);
  value = program.apply(kMul, std::array{value, scale}, kFloat32);
  for (const ElementType type : {encoding.rounded, encoding.decoded}) {
    if (program.instructions()[value].type != type) value = program.apply(kCast, std::array{value}, type);
  }
  program.splice(op.prologue, std::array{value});
  return program;
}

std::optional<ConvForm> ConvForm::of(const ir::Op& op, std::span<const ir::Type> inputs) {
  const auto* conv = op.as<ir::Conv>();
  if (!conv) return std::nullopt;
  const ir::Type& w = inputs[1];
  const size_t rank = inputs[0].rank();
  const auto adds_no_channels = [&](const ir::Type& side) {
    return side.rank() <= rank &&
           (w.shape[1] != 1 || side.rank() + 1 < rank || side.shape[side.rank() + 1 - rank] == 1);
  };
  const bool has_codes = multiplies_codes(*conv, inputs);
  const bool scales_integers = conv->a.has_scale && conv->a.decoded == kInt32;
  const bool has_floats = ir::is_float32_or_half(conv->product_type(w.element)) && !scales_integers;
  const ir::Program reader = input_program(*conv);
  const bool is_tuned = (has_codes || has_floats) && ir::fixed(w.shape) && w.count() != 0 &&
                        is_image_rank(rank) && reader.fits_float_lanes() &&
                        reader.instructions().size() <= ir::Program::kMaxInstructions &&
                        conv->epilogue.fits_float_lanes() && is_quick_to_bind(*conv) &&
                        std::ranges::all_of(inputs.subspan(conv->operand_count()), adds_no_channels);
  if (!is_tuned) return std::nullopt;
  const ir::Extents weight = ir::evaluate(w.shape, {});
  return ConvForm{*conv,
                  weight[0],
                  weight[0] / ir::Extents(conv->window).product(),
                  weight[1] / conv->groups,
                  has_codes,
                  has_codes && conv->epilogue.empty()};
}

bool ConvForm::is_depthwise() const {
  constexpr int64_t kMostExactTerms = (1 << 24) / (255 * 255);  // Its sums are in float32.
  return op.groups > 1 && tap_depth == columns && columns < kPanel &&
         std::has_single_bit<uint64_t>(columns) && !gives_int32 && (!has_codes || depth <= kMostExactTerms);
}

bool ConvForm::suits_winograd(std::span<const ir::Type> inputs) const {
  // With fewer channels the transforms cost what the products save, and in a smaller image the cells'
  // overhang does.
  constexpr int64_t kFewestInputs = 16;
  constexpr int64_t kFewestColumns = 8;
  static constexpr int64_t kShortestSide = 6;
  const ir::Axes ones{1, 1};
  if (op.window != ir::Axes{3, 3} || op.strides != ones || op.dilations != ones || op.groups != 1 ||
      op.transposed || has_codes || tap_depth < kFewestInputs || columns < kFewestColumns)
    return false;
  const ir::Shape own{inputs[0].shape[0], columns, op.lengths[0], op.lengths[1]};
  const auto repeats_no_result = [&](const ir::Type& side) {
    return std::equal(side.shape.rbegin(), side.shape.rend(), own.rbegin(),
                      [](const ir::Size& size, const ir::Size& whole) { return size == 1 || size == whole; });
  };
  const auto is_long = [](const ir::Size& length) {
    return length.constant().value_or(kShortestSide) >= kShortestSide;
  };
  return std::ranges::all_of(op.lengths, is_long) &&
         std::ranges::all_of(inputs.subspan(op.operand_count()), repeats_no_result);
}

ProductKind ConvForm::product() const {
  return {.rows = ProductKind::Rows::kWindows,
          .has_integer_codes = has_codes,
          .gives_int32 = gives_int32,
          .tap_depth = tap_depth};
}

std::optional<PackableWeight> conv_weight(const ir::Op& op, std::span<const ir::Type> inputs) {
  const std::optional<ConvForm> form = ConvForm::of(op, inputs);
  const bool groups_start_panels =
      form && (form->op.groups == 1 || form->is_depthwise() || form->columns % kPanel == 0);
  if (!groups_start_panels) return std::nullopt;
  // A quad cannot hold the channels of two taps.
  const bool is_in_quads = form->has_codes && !form->is_depthwise() && form->tap_depth % 4 == 0;
  const std::string_view layout = is_in_quads ? kSignedQuadLayout : kPanelLayout;
  return PackableWeight{.encoding = form->op.b,
                        .positions = form->op.right<int64_t>(ir::all_axes(inputs.size())),
                        .preferred_layout = layout,
                        .other_layout = layout};
}

KernelPointer make_conv(const KernelContext& context) {
  const ir::Types inputs = context.plan.types_of(context.step.inputs);
  const std::optional<ConvForm> form = ConvForm::of(context.step.op, inputs);
  if (!form) return nullptr;
  if (form->is_depthwise()) return make_depthwise_conv(context, *form);
  if (context.step.tuning.uses_winograd && form->suits_winograd(inputs))
    return make_winograd_conv(context, *form);
  return make_direct_conv(context, *form);
}

}  // namespace tilefuse::cpu
