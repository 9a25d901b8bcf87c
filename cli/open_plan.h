#pragma once

#include <filesystem>

#include "cli/verbs.h"

namespace tilefuse::cli {

// Compiles a model, and shows its progress if standard error is a terminal.
Plan compile_with_progress(const std::filesystem::path& model, CompileOptions options);

// Whether `file` is to be read as a plan: it is one, or is named as one and so is a damaged one.
bool is_meant_as_plan(const std::filesystem::path& file);

// Loads the verb's plan, or compiles its model in memory.
Plan open_plan(const Arguments& arguments);

}  // namespace tilefuse::cli
