#pragma once

#include <optional>

#include "runtime/plan.h"
#include "tilefuse/decoder_info.h"

namespace tilefuse::runtime {

// Throws kInvalidPlan unless the limits are in range, and each state is an input of its own.
void check_decoder(const DecoderInfo& decoder, const ir::Signature& signature);

// The migration for paged plans that declare nothing, as the first release wrote them. It reads their steps.
std::optional<DecoderInfo> infer_decoder(const Plan& plan);

}  // namespace tilefuse::runtime
