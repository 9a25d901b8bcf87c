#pragma once

#include <filesystem>
#include <string>

#include "cli/verbs.h"

namespace tilefuse::cli {

// One line on standard error if that is a terminal, which is rewritten in place and leaves no trace.
class ProgressLine {
 public:
  ProgressLine() = default;
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine() { clear(); }

  // The options, with this line as their `on_progress`.
  CompileOptions showing(CompileOptions options);
  void clear();

 private:
  std::string shown_;
};

Plan compile_with_progress(const std::filesystem::path& model, const CompileOptions& options);

// Whether `file` is to be read as a plan: it starts as one does, or has a plan's name and may be damaged.
bool is_meant_as_plan(const std::filesystem::path& file);

// Loads the verb's plan, or compiles its model in memory.
Plan open_plan(const Arguments& arguments);

// Says on standard error why a decoder generates one sequence at a time, if there is a reason.
void note_unpaged(std::string_view reason);

}  // namespace tilefuse::cli
