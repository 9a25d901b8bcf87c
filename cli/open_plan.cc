#include "cli/open_plan.h"

#include <unistd.h>

#include <cstdio>

#include "cli/display.h"
#include "support/error.h"
#include "support/extension.h"
#include "support/text.h"

namespace tilefuse::cli {

CompileOptions ProgressLine::showing(CompileOptions options) {
  if (isatty(STDERR_FILENO) == 0) return options;
  options.on_progress = [this](std::string_view stage, double fraction) {
    std::string text =
        fraction > 0 ? fmt::format("{}: {:.0f}%", stage, 100 * fraction) : fmt::format("{}...", stage);
    if (text != shown_) fmt::print(stderr, "\r\033[K{}", shown_ = std::move(text));
  };
  return options;
}

void ProgressLine::clear() {
  if (!shown_.empty()) std::fputs("\r\033[K", stderr);
  shown_.clear();
}

Plan compile_with_progress(const std::filesystem::path& model, const CompileOptions& options) {
  ProgressLine line;
  return tilefuse::compile(model, line.showing(options));
}

bool is_meant_as_plan(const std::filesystem::path& file) {
  return Plan::is_plan_file(file) || has_extension(file, ".plan");
}

Plan open_plan(const Arguments& arguments) {
  if (!is_meant_as_plan(arguments.file)) return compile_with_progress(arguments.file, arguments.compile);
  if (arguments.has_compile_flags) {
    fail(ErrorKind::kInvalidArgument, "{} is already compiled, so the flags for compiling cannot apply",
         quote(arguments.file.string()));
  }
  return Plan::load(arguments.file, {.verify_weights = arguments.verify});
}

void note_unpaged(std::string_view reason) {
  if (!reason.empty())
    fmt::println(stderr, "It generates one sequence at a time, since {}", printable(reason));
}

}  // namespace tilefuse::cli
