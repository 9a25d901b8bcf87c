#include <algorithm>

#include "cli/difference.h"
#include "cli/open_plan.h"
#include "support/error.h"
#include "support/text.h"
#include "tilefuse/session.h"

namespace tilefuse::cli {
namespace {

namespace fs = std::filesystem;

// input_0.pb, input_1.pb and so on, for as long as they go.
std::vector<Tensor> read_numbered(const fs::path& folder, std::string_view role) {
  std::vector<Tensor> tensors;
  const auto next = [&] { return folder / fmt::format("{}_{}.pb", role, tensors.size()); };
  while (fs::exists(next())) tensors.push_back(read_onnx_tensor(next()));
  return tensors;
}

std::vector<fs::path> data_sets_in(const fs::path& folder) {
  std::vector<fs::path> sets;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (entry.is_directory() && entry.path().filename().string().starts_with("test_data_set"))
      sets.push_back(entry.path());
  }
  if (sets.empty()) fail(ErrorKind::kInvalidArgument, "it has no test_data_set_* folder");
  std::ranges::sort(sets);
  return sets;
}

void check_data_set(const fs::path& set, const Plan& plan, Session& session, const Arguments& arguments) {
  const std::vector<Tensor> actual = session.run(read_numbered(set, "input"));
  const std::vector<Tensor> expected = read_numbered(set, "output");
  if (expected.size() != actual.size()) {
    fail(ErrorKind::kInvalidArgument, "it has {} outputs, but the model gives {}", expected.size(),
         actual.size());
  }
  for (size_t i = 0; i < actual.size(); ++i) {
    const std::string mismatch =
        measure_difference(actual[i], expected[i], arguments.rtol, arguments.atol).mismatch;
    if (!mismatch.empty())
      fail(ErrorKind::kInvalidArgument, "output {}: {}", quote(plan.outputs()[i].name), mismatch);
  }
}

void check_folder(const fs::path& folder, const Arguments& arguments) {
  const Plan plan = compile_with_progress(folder / "model.onnx", arguments.compile);
  Session session(plan, {.threads = arguments.threads});
  for (const fs::path& set : data_sets_in(folder)) {
    with_context(printable(set.filename().string()), [&] { check_data_set(set, plan, session, arguments); });
  }
}

}  // namespace

int check(const Arguments& arguments) {
  size_t failed = 0;
  for (const fs::path& folder : arguments.folders) {
    const std::string name = printable(folder.string());
    try {
      check_folder(folder, arguments);
      fmt::println("PASS {}", name);
    } catch (const Error& error) {
      fmt::println("{} {}: {}", error.kind() == ErrorKind::kUnsupported ? "UNSUPPORTED" : "FAIL", name,
                   error.what());
      ++failed;
    }
  }
  fmt::println("{} passed, {} failed", arguments.folders.size() - failed, failed);
  if (failed > 0)
    fail(ErrorKind::kInvalidArgument, "{} of {} folders failed", failed, arguments.folders.size());
  return 0;
}

}  // namespace tilefuse::cli
