#include "cli/open_plan.h"

#include <unistd.h>

#include <cstdio>

#include "support/error.h"
#include "support/text.h"

namespace tilefuse::cli {
namespace {

// One line on the terminal, which is rewritten in place and leaves no trace.
class ProgressLine {
 public:
  ProgressLine() = default;
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine() { clear(); }

  void show(std::string_view stage, double fraction) {
    std::string text =
        fraction > 0 ? fmt::format("{}: {:.0f}%", stage, 100 * fraction) : fmt::format("{}...", stage);
    if (is_terminal_ && text != shown_) fmt::print(stderr, "\r\033[K{}", shown_ = std::move(text));
  }

  void clear() {
    if (!shown_.empty()) std::fputs("\r\033[K", stderr);
    shown_.clear();
  }

 private:
  bool is_terminal_ = isatty(STDERR_FILENO) != 0;
  std::string shown_;
};

}  // namespace

Plan compile_with_progress(const std::filesystem::path& model, CompileOptions options) {
  ProgressLine line;
  options.on_progress = [&](std::string_view stage, double fraction) { line.show(stage, fraction); };
  return tilefuse::compile(model, options);
}

bool is_meant_as_plan(const std::filesystem::path& file) {
  return Plan::is_plan_file(file) || file.extension() == ".plan";
}

Plan open_plan(const Arguments& arguments) {
  if (!is_meant_as_plan(arguments.file)) return compile_with_progress(arguments.file, arguments.compile);
  if (arguments.has_compile_flags) {
    fail(ErrorKind::kInvalidArgument, "{} is already compiled, so the flags for compiling cannot apply",
         quote(arguments.file.string()));
  }
  return Plan::load(arguments.file, {.verify_weights = arguments.verify});
}

}  // namespace tilefuse::cli
