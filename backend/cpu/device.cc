#include "backend/cpu/device.h"

#include <cstdlib>

#include "backend/cpu/collectives/steps.h"
#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/matmul/operand.h"
#include "backend/cpu/queue.h"
#include "ir/ops/collective.h"
#include "ir/ops/quantized.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::cpu {

const Primitives& default_primitives() {
  const char* wanted = std::getenv("TILEFUSE_ISA");
  std::vector<std::string> names;
  for (const Primitives* simd : supported_primitives()) {
    if (!wanted || *wanted == '\0' || simd->name == wanted) return *simd;
    names.emplace_back(simd->name);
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

std::string_view Device::preferred_layout(const ir::Op& op, std::span<const ir::Type> inputs,
                                          size_t operand) const {
  if (const auto* fused = op.as<ir::MatMulAllReduce>())
    return preferred_layout(fused->matmul, inputs.first(fused->matmul_inputs), operand);
  const auto layout_in = [&](const ir::Encoding& encoding, const auto& parts_of) {
    const ir::Axes positions = ir::all_axes(inputs.size());
    const ir::Axes own = encoding.inputs(parts_of(std::span(positions)));
    const auto found = std::ranges::find(own, static_cast<int64_t>(operand));
    return found == own.end()
               ? runtime::kRowMajor
               : encoding.inputs(weight_layouts(encoding, parts_of(inputs)))[found - own.begin()];
  };
  if (is_tuned_matmul(op, inputs)) {
    const ir::MatMul& matmul = *op.as<ir::MatMul>();
    return layout_in(matmul.b, [&](auto all) { return matmul.right(all); });
  }
  if (operand == 1 && is_conv_in_panels(op, inputs)) return kPanelLayout;
  if (is_tuned_lookup(op)) {
    const ir::Lookup& lookup = *op.as<ir::Lookup>();
    return layout_in(lookup.encoding, [&](auto all) { return lookup.table(all); });
  }
  return runtime::kRowMajor;
}

SharedBytes Device::pack(std::string_view layout, const ir::TensorView& weight) const {
  return cpu::pack(layout, weight, simd_);
}

int64_t Device::packed_bytes(std::string_view layout, ElementType type, const ir::Extents& shape) const {
  return cpu::packed_bytes(layout, type, shape);
}

}  // namespace tilefuse::cpu
