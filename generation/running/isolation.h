#pragma once

#include <expected>
#include <string>
#include <vector>

#include "generation/running/runner.h"

namespace tilefuse::generation {

// An entry's rows of logits, or why the model cannot run on it.
using EntryResult = std::expected<std::vector<float>, std::string>;

// For a batch that has failed with `error`: runs it again in halves, down to the entries that fail alone. An
// entry's logits do not depend on its batch, and writing its state twice does no harm.
//
// An entry that fails only with its drafts loses them, since they may be tokens that it would never pick.
std::vector<EntryResult> isolate_failures(Runner& runner, std::span<BatchEntry> batch, const Error& error);

}  // namespace tilefuse::generation
