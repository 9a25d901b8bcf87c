// Copies between the host's memory and a device's. The scheduler adds them, and both ends are dense.
#pragma once

#include "ir/ops/views.h"

namespace tilefuse::ir {

struct Upload : Copy {
  static constexpr std::string_view kName = "Upload";
};

struct Download : Copy {
  static constexpr std::string_view kName = "Download";
};

inline bool is_transfer(const Op& op) { return op.as<Upload>() || op.as<Download>(); }

}  // namespace tilefuse::ir
