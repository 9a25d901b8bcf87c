#include <algorithm>
#include <ranges>

#include "cli/difference.h"
#include "cli/open_plan.h"
#include "cli/strings.h"
#include "support/error.h"
#include "support/text.h"
#include "tilefuse/jit.h"
#include "tilefuse/sequence.h"

namespace tilefuse::cli {
namespace {

namespace fs = std::filesystem;

// A value's tensors, as read_onnx_value gives them.
using Content = std::optional<std::vector<Tensor>>;

bool is_packed(const ValueInfo& value) {
  return value.is_optional || value.kind == ValueInfo::Kind::kSequence;
}

// input_0.pb, input_1.pb and so on.
std::vector<Content> read_numbered(const fs::path& folder, std::string_view role,
                                   std::span<const ValueInfo> values, Strings& strings) {
  const auto file = [&](size_t number) { return folder / fmt::format("{}_{}.pb", role, number); };
  size_t count = 0;
  while (fs::exists(file(count))) ++count;
  if (count != values.size())
    fail(ErrorKind::kInvalidArgument, "it has {} {}s, but the model has {}", count, role, values.size());
  std::vector<Content> contents;
  for (const ValueInfo& value : values)
    contents.push_back(
        read_onnx_value(file(contents.size()), value, std::bind_front(&Strings::number_of, &strings)));
  return contents;
}

std::vector<Tensor> to_tensors(std::span<const ValueInfo> values, std::span<const Content> contents) {
  std::vector<Tensor> tensors;
  for (const auto& [value, content] : std::views::zip(values, contents)) {
    const std::vector<Tensor> items = content.value_or(std::vector<Tensor>());
    if (value.is_optional)
      tensors.emplace_back(ElementType::kBool, std::vector<int64_t>()).elements<bool>()[0] =
          content.has_value();
    if (is_packed(value)) {
      const auto [data, index] = pack_sequence(value.type, items);
      tensors.insert(tensors.end(), {data, index});
    } else {
      tensors.push_back(items.front());
    }
  }
  return tensors;
}

// Takes the value's tensors from the front.
Content take_content(const ValueInfo& value, std::span<const Tensor>& tensors) {
  const auto take = [&] { return std::exchange(tensors, tensors.subspan(1)).front(); };
  const bool is_present = !value.is_optional || take().elements<bool>()[0];
  const std::vector<Tensor> items =
      is_packed(value) ? unpack_sequence({take(), take()}) : std::vector{take()};
  return is_present ? Content(items) : std::nullopt;
}

std::string mismatch_of(const Content& actual, const Content& expected, const Arguments& arguments) {
  if (!actual || !expected) return actual ? "it should be empty" : expected ? "it is empty" : "";
  if (actual->size() != expected->size())
    return fmt::format("it has {} items, but should have {}", actual->size(), expected->size());
  for (const auto& [one, other] : std::views::zip(*actual, *expected)) {
    std::string mismatch = measure_difference(one, other, arguments.rtol, arguments.atol).mismatch;
    if (!mismatch.empty()) return mismatch;
  }
  return "";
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

void check_data_set(const fs::path& set, JitSession& session, const Arguments& arguments) {
  Strings strings(session.model());
  const std::vector<ValueInfo> inputs = session.model().inputs;
  const std::vector<Tensor> results =
      session.run(to_tensors(inputs, read_numbered(set, "input", inputs, strings)));

  const ModelInfo model = session.model();
  strings.add_known(model);
  std::span<const Tensor> remaining = results;
  for (const auto& [output, expected] :
       std::views::zip(model.outputs, read_numbered(set, "output", model.outputs, strings))) {
    const std::string mismatch = mismatch_of(take_content(output, remaining), expected, arguments);
    if (!mismatch.empty()) fail(ErrorKind::kInvalidArgument, "output {}: {}", quote(output.name), mismatch);
  }
}

void check_folder(const fs::path& folder, const Arguments& arguments) {
  ProgressLine progress;
  JitSession session(folder / "model.onnx", progress.showing(arguments.compile),
                     {.threads = arguments.threads});
  for (const fs::path& set : data_sets_in(folder)) {
    with_context(printable(set.filename().string()), [&] { check_data_set(set, session, arguments); });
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
