#pragma once

#include <expected>
#include <string>
#include <vector>

#include "generation/paged_model.h"

namespace tilefuse::generation {

// A share's rows of logits, or why the model cannot run on it.
using ShareResult = std::expected<std::vector<float>, std::string>;

// For a batch that has failed with `error`: runs it again in halves, down to the shares that fail alone. A
// share's logits do not depend on its batch, and writing its keys and values twice does no harm.
//
// A share that fails only with its drafts loses them, since they may be tokens that it would never pick.
std::vector<ShareResult> isolate_failures(PagedModel& model, std::span<Share> batch, const Error& error);

}  // namespace tilefuse::generation
