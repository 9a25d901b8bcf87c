// The files that `run` writes.
#pragma once

#include <filesystem>
#include <span>

#include "cli/ranks.h"
#include "cli/strings.h"

namespace tilefuse::cli {

// Throws if an output or the trace would replace a file that any rank reads, or one of another kind. All the
// ranks must call it. `model_files` are those that the plan or the reference was made from.
void check_destinations(const Rank& rank, std::span<const TensorInfo> outputs,
                        std::span<const std::filesystem::path> model_files, const Strings& strings);

// Into the folder of -o.
void write_outputs(const Arguments& arguments, std::span<const TensorInfo> infos,
                   std::span<const Tensor> outputs, const Strings& strings);

}  // namespace tilefuse::cli
