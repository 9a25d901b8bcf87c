#include "cli/python_package.h"

#include <unistd.h>

#include <cstdlib>
#include <vector>

#include "cli/display.h"
#include "support/extension.h"

namespace tilefuse::cli {
namespace {

// The package runs this program in turn, and must not get the same words back.
constexpr const char* kHandedOver = "TILEFUSE_HANDED_OVER";

// With -c, Python would import from the current folder, which may be a download.
constexpr const char* kScript = R"(
import sys
sys.path = [folder for folder in sys.path if folder]
import importlib.util
complaint = sys.argv.pop(1)
if importlib.util.find_spec("tilefuse") is None:
    sys.exit("tilefuse: error: " + complaint)
from tilefuse.__main__ import main
main()
)";

}  // namespace

bool names_checkpoint(const std::filesystem::path& model) {
  std::error_code ignored;
  if (std::filesystem::exists(model, ignored)) return std::filesystem::exists(model / "config.json", ignored);
  if (std::filesystem::exists(model.parent_path(), ignored)) return false;
  const auto has = [&](const char* extension) { return has_extension(model, extension); };
  return model.is_relative() && std::ranges::distance(model) == 2 && !model.string().starts_with('.') &&
         !model.string().contains('{') &&
         !std::ranges::any_of(std::array{".onnx", ".onnxtxt", ".onnxtext", ".plan"}, has);
}

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread has started.
int hand_over(const NeedsPackage& need, std::span<char*> words) {
  if (std::getenv(kHandedOver)) return complain(fmt::format("{}, and cannot be used here", need.what()));
  const std::string complaint = fmt::format("{}, which needs python3 with the tilefuse package", need.what());
  std::vector<const char*> command{"python3", "-c", kScript, complaint.c_str()};
  command.insert(command.end(), words.begin() + 1, words.end());
  command.push_back(nullptr);
  setenv(kHandedOver, "1", 1);
  execvp(command.front(), const_cast<char**>(command.data()));
  return complain(complaint);
}
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace tilefuse::cli
