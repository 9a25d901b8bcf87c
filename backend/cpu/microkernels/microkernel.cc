#include "backend/cpu/microkernels/microkernel.h"

#include <algorithm>
#include <array>

namespace tilefuse::cpu {

const MicrokernelKind& choose_microkernel(const ProductKind& product) {
  // The first that takes the product wins. The last three take all products between them.
  static constexpr std::array kKinds{&kIntegerMicrokernel, &kDenseMicrokernel, &kWindowMicrokernel,
                                     &kDepthwiseMicrokernel};
  return **std::ranges::find_if(kKinds, [&](const MicrokernelKind* kind) { return kind->takes(product); });
}

}  // namespace tilefuse::cpu
