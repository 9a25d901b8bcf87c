#include "backend/cpu/device.h"

#include <cstdlib>
#include <utility>

#include "backend/cpu/collectives/steps.h"
#include "backend/cpu/conv/forms.h"
#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/microkernels/panels.h"
#include "backend/cpu/queue.h"
#include "ir/ops/collective.h"
#include "ir/ops/indexing.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::cpu {
namespace {

bool holds_codes(const PackableWeight& weight, size_t operand) {
  return std::cmp_equal(operand, weight.positions.codes);
}

// Scales and zero points can lie in panels where each column has its own.
bool holds_column_parameters(const PackableWeight& weight, std::span<const ir::Type> inputs, size_t operand) {
  return weight.encoding.block_from_end(0) == 1 && inputs[operand].rank() > 0 &&
         std::ranges::contains(weight.encoding.inputs(weight.positions), static_cast<int64_t>(operand));
}

// The weight of which this operand is a part that can be packed, if there is one.
std::optional<PackableWeight> weight_holding(const ir::Op& op, std::span<const ir::Type> inputs,
                                             size_t operand) {
  if (const auto* fused = op.as<ir::MatMulAllReduce>())
    return weight_holding(fused->matmul, inputs.first(fused->matmul_inputs), operand);
  for (const auto weight_of : {matmul_weight, conv_weight, lookup_weight}) {
    std::optional<PackableWeight> weight = weight_of(op, inputs);
    if (weight && operand < inputs.size() &&
        (holds_codes(*weight, operand) || holds_column_parameters(*weight, inputs, operand)))
      return weight;
  }
  return std::nullopt;
}

}  // namespace

const InstructionSet& default_instruction_set() {
  const char* wanted = std::getenv("TILEFUSE_ISA");
  std::vector<std::string> names;
  for (const InstructionSet& simd : supported_instruction_sets()) {
    if (!wanted || *wanted == '\0' || simd.name == wanted) return simd;
    names.emplace_back(simd.name);
  }
  fail(ErrorKind::kInvalidArgument, "TILEFUSE_ISA is {}, but this CPU has {}", quote(wanted ? wanted : ""),
       quote_list(names));
}

std::unique_ptr<runtime::Queue> Device::make_queue(const runtime::QueueOptions& options) const {
  return cpu::make_queue(simd_, options);
}

runtime::KernelSummary Device::summarize(const runtime::Plan& plan, const runtime::Step& step,
                                         std::optional<ir::Bindings> symbols) const {
  if (const std::optional<runtime::Step> product = product_of(step))
    return summarize(plan, *product, symbols);
  if (ir::is_collective(step.op)) return {true};
  const KernelPointer kernel = make_tuned_kernel({plan, step, simd_, available_threads()});
  if (!kernel || !symbols) return {kernel != nullptr};
  // Binding reads no element, so the tensors need no memory.
  const auto views = [&](std::span<const runtime::ValueId> ids) {
    std::vector<ir::TensorView> result;
    for (const runtime::ValueId id : ids) {
      const auto& [type, buffer, layout, is_on_device] = plan.values[id];
      result.push_back(
          {type.element, ir::evaluate(type.shape, *symbols), ir::evaluate(layout.strides, *symbols)});
      ir::byte_count(type.element, result.back().shape);
    }
    return result;
  };
  kernel->bind({views(step.inputs), views(step.outputs), *symbols});
  return {true, std::ranges::max(kernel->work().tiles) > 0 ? kernel->describe_tile() : ""};
}

bool Device::suits_winograd(const runtime::TypedOp& step) const {
  const std::optional<ConvForm> form = ConvForm::of(step.op, step.inputs);
  return form && form->suits_winograd(step.inputs);
}

// A convolution gains from this only beside one that does little arithmetic for each element, or before a
// pool.
bool Device::can_inline(const runtime::TypedOp& producer, const runtime::TypedOp& reader,
                        size_t operand) const {
  const std::optional<ConvForm> before = ConvForm::of(producer.op, producer.inputs);
  const std::optional<ConvForm> after = ConvForm::of(reader.op, reader.inputs);
  const bool streams = streams_images(producer.op, producer.inputs);
  if (after) {
    const bool is_light =
        before && (after->is_depthwise() || (before->is_depthwise() && after->is_pointwise()));
    return operand == 0 && (streams || is_light);
  }
  if (pools_images(reader.op, reader.inputs, simd_))
    return streams || before || pools_images(producer.op, producer.inputs, simd_);
  return streams && !reader.op.as<ir::Concat>() && streams_images(reader.op, reader.inputs);
}

bool Device::accepts_layout(const ir::Op& op, std::span<const ir::Type> inputs, size_t operand,
                            std::string_view layout) const {
  const std::optional<PackableWeight> weight = weight_holding(op, inputs, operand);
  if (!weight) return false;
  return layout == kPanelLayout || (layout == weight->other_layout && holds_codes(*weight, operand));
}

std::string_view Device::preferred_layout(const ir::Op& op, std::span<const ir::Type> inputs,
                                          size_t operand) const {
  const std::optional<PackableWeight> weight = weight_holding(op, inputs, operand);
  if (!weight) return runtime::kRowMajor;
  return holds_codes(*weight, operand) ? weight->preferred_layout : kPanelLayout;
}

SharedBytes Device::pack(std::string_view layout, const ir::TensorView& weight) const {
  return cpu::pack(layout, weight, simd_);
}

int64_t Device::packed_bytes(std::string_view layout, ElementType type, const ir::Extents& shape) const {
  return cpu::packed_bytes(layout, type, shape);
}

}  // namespace tilefuse::cpu
