#pragma once

#include "backend/cuda/kernels/simt.h"

namespace tilefuse::cuda {

// An invalid value that a kernel has met, such as an index out of range. The host turns it into an error once
// the run has ended.
struct Fault {
  enum class Kind { kNone, kDivisionByZero, kIndex, kOutOfRange, kBeyondTable, kOverflow, kStateSlots };

  Kind kind;
  int64_t details[4];
  int source;
};

// Keeps the first fault of a run. The kernel then goes on, inside its buffers.
struct FaultReporter {
  int* is_claimed;
  Fault* record;  // In the host's memory, so that a run without one copies nothing.
  int source;     // Names the step.

  HOST_DEVICE void report(Fault fault) const {
    fault.source = source;
    if (claim(is_claimed)) *record = fault;
  }

  // The position that an index names in an axis, or else 0.
  HOST_DEVICE int64_t resolve(__int128 index, int64_t size) const {
    if (index >= -size && index < size) return static_cast<int64_t>(index < 0 ? index + size : index);
    report({Fault::Kind::kIndex, {static_cast<int64_t>(index), size, index > INT64_MAX}});
    return 0;
  }
};

}  // namespace tilefuse::cuda
