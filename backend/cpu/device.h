#pragma once

#include "backend/cpu/simd/instruction_set.h"
#include "runtime/device.h"

namespace tilefuse::cpu {

// The best instruction set of this CPU, or the one that the environment variable TILEFUSE_ISA names.
const InstructionSet& default_instruction_set();

class Device : public runtime::Device {
 public:
  explicit Device(const InstructionSet& simd = default_instruction_set()) : simd_(simd) {}

  std::string_view name() const override { return "cpu"; }
  bool sums_scaled_codes_exactly() const override { return true; }
  std::unique_ptr<runtime::Queue> make_queue(const runtime::QueueOptions& options) const override;
  runtime::KernelSummary summarize(const runtime::Plan& plan, const runtime::Step& step,
                                   std::optional<ir::Bindings> symbols) const override;

  bool suits_winograd(const runtime::TypedOp& step) const override;
  bool can_inline(const runtime::TypedOp& producer, const runtime::TypedOp& reader,
                  size_t operand) const override;

  bool accepts_layout(const ir::Op& op, std::span<const ir::Type> inputs, size_t operand,
                      std::string_view layout) const override;
  std::string_view preferred_layout(const ir::Op& op, std::span<const ir::Type> inputs,
                                    size_t operand) const override;
  SharedBytes pack(std::string_view layout, const ir::TensorView& weight) const override;
  int64_t packed_bytes(std::string_view layout, ElementType type, const ir::Extents& shape) const override;

 private:
  const InstructionSet& simd_;
};

}  // namespace tilefuse::cpu
