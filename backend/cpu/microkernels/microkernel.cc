#include "backend/cpu/microkernels/microkernel.h"

#include <algorithm>
#include <array>

namespace tilefuse::cpu {

const MicrokernelKind& choose_microkernel(const ProductKind& product) {
  // The first that takes the product wins. The last two take all products between them.
  static constexpr std::array kKinds{&kIntegerMicrokernel, &kCodeMicrokernel, &kDenseMicrokernel,
                                     &kWindowMicrokernel};
  return **std::ranges::find_if(kKinds, [&](const MicrokernelKind* kind) { return kind->takes(product); });
}

}  // namespace tilefuse::cpu
