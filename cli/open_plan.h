#pragma once

#include <filesystem>

#include "cli/verbs.h"

namespace tilefuse::cli {

// Compiles a model, and shows its progress if standard error is a terminal.
Plan compile_with_progress(const std::filesystem::path& model, CompileOptions options);

// Whether `file` is to be read as a plan: it starts as one does, or has a plan's name and may be damaged.
bool is_meant_as_plan(const std::filesystem::path& file);

// Loads the verb's plan, or compiles its model in memory.
Plan open_plan(const Arguments& arguments);

}  // namespace tilefuse::cli
