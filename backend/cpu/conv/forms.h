// Which kernel a convolution gets, as far as its op and its types tell.
#pragma once

#include <span>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/microkernels/microkernel.h"
#include "ir/ops/convolution.h"

namespace tilefuse::cpu {

struct ConvForm {
  // Nothing unless the op is a convolution that a kernel takes.
  static std::optional<ConvForm> of(const ir::Op& op, std::span<const ir::Type> inputs);

  const ir::Conv& op;
  int64_t depth;
  int64_t tap_depth;  // The input channels of a group,
  int64_t columns;    // and its output channels.
  bool has_codes;     // Its sums are those of integers.
  bool gives_int32;

  // Groups so narrow that several share a vector.
  bool is_depthwise() const;
  bool is_pointwise() const { return depth == tap_depth; }
  bool suits_winograd(std::span<const ir::Type> inputs) const;
  ProductKind product() const;
};

// The program that decodes the input and applies the prologue. Its inputs are the op's input, and then the
// parameters of that input's encoding.
ir::Program input_program(const ir::Conv& op);

KernelPointer make_depthwise_conv(const KernelContext& context, const ConvForm& form);
KernelPointer make_direct_conv(const KernelContext& context, const ConvForm& form);
KernelPointer make_winograd_conv(const KernelContext& context, const ConvForm& form);

}  // namespace tilefuse::cpu
