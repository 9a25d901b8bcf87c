#include "backend/cpu/microkernels/microkernel.h"

#include <algorithm>
#include <array>

namespace tilefuse::cpu {

std::unique_ptr<Microkernel> make_microkernel(const MicrokernelContext& context) {
  // The first that takes the product wins. The last two take all products between them.
  static constexpr std::array kKinds{&kIntegerMicrokernel, &kCodeMicrokernel, &kBfloat16Microkernel,
                                     &kDenseMicrokernel, &kWindowMicrokernel};
  const auto takes = [&](const MicrokernelKind* kind) { return kind->takes(context); };
  return (*std::ranges::find_if(kKinds, takes))->make(context);
}

}  // namespace tilefuse::cpu
