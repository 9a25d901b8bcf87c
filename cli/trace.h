#pragma once

#include <span>

#include "cli/ranks.h"
#include "support/atomic_file.h"

namespace tilefuse::cli {

inline constexpr FileKind kTraceFiles{"a trace", ".json", R"({"traceEvents")"};

// Makes one run, and writes what every rank did in it to the file of --trace, as Perfetto reads it.
void run_and_trace(const Rank& rank, const Plan& plan, Session& session, std::span<const Tensor> inputs,
                   std::span<const Tensor> outputs);

}  // namespace tilefuse::cli
