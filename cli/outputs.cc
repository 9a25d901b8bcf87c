#include "cli/outputs.h"

#include <algorithm>
#include <cctype>
#include <ranges>
#include <set>

#include "cli/npy.h"
#include "cli/trace.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::cli {
namespace {

namespace fs = std::filesystem;

constexpr FileKind kOnnxTensorFiles{"an ONNX tensor", ".pb", ""};

// A name that stays inside the folder, is not hidden, and is not in `taken`.
std::string file_stem(std::string name, std::set<std::string>& taken) {
  constexpr size_t kLongest = 200;
  name.resize(std::clamp<size_t>(name.size(), 1, kLongest), '_');
  const auto is_unsafe = [](unsigned char c) { return c < 0x80 && !std::isalnum(c) && c != '.' && c != '-'; };
  std::ranges::replace_if(name, is_unsafe, '_');
  if (name.front() == '.' || name.front() == '-') name.front() = '_';
  std::string stem = name;
  for (int copy = 2; !taken.insert(stem).second; ++copy) stem = fmt::format("{}_{}", name, copy);
  return stem;
}

struct OutputFile {
  fs::path path;
  bool is_npy;

  const FileKind& kind() const { return is_npy ? kNpyFiles : kOnnxTensorFiles; }
};

std::vector<OutputFile> output_files(const Arguments& arguments, std::span<const TensorInfo> outputs,
                                     const Strings& strings) {
  std::vector<OutputFile> files;
  std::set<std::string> taken;
  for (const TensorInfo& output : outputs) {
    const std::string stem =
        arguments.format == "pb" ? fmt::format("output_{}", files.size()) : file_stem(output.name, taken);
    OutputFile& file = files.emplace_back(
        arguments.output / stem,
        strings.are_in(output.name) || (arguments.format == "npy" && numpy_has(output.type)));
    file.path += file.kind().extension;
  }
  return files;
}

// Those of all the ranks.
std::vector<fs::path> files_read(const Rank& rank, std::span<const fs::path> model_files) {
  std::string own;
  const auto add = [&](const fs::path& path) {
    if (!path.empty()) own += fs::absolute(path).string() + '\0';
  };
  add(rank.arguments.file);
  std::ranges::for_each(model_files, add);
  for (const std::string& flag : rank.arguments.inputs) {
    // The path may start after any '='. It does no harm to spare the others too.
    add(flag);
    for (size_t at = 0; (at = flag.find('=', at)) != std::string::npos;) add(flag.substr(++at));
  }
  std::set<fs::path> all;
  for (const std::string& paths : rank.communicator.all_gather(own)) {
    for (const auto path : std::views::split(paths, '\0')) all.emplace(std::string_view(path));
  }
  return {all.begin(), all.end()};
}

}  // namespace

void check_destinations(const Rank& rank, std::span<const TensorInfo> outputs,
                        std::span<const fs::path> model_files, const Strings& strings) {
  const Arguments& arguments = rank.arguments;
  const std::vector<fs::path> sources = files_read(rank, model_files);
  const bool writes_trace = !arguments.trace.empty() && rank.writes(rank.given.trace);
  if (writes_trace) check_replaceable(arguments.trace, kTraceFiles, sources);
  if (arguments.output.empty() || !rank.writes(rank.given.output)) return;
  for (const OutputFile& file : output_files(arguments, outputs, strings)) {
    check_replaceable(file.path, file.kind(), sources);
    if (writes_trace &&
        fs::weakly_canonical(fs::absolute(file.path)) == fs::weakly_canonical(fs::absolute(arguments.trace)))
      fail(ErrorKind::kInvalidArgument, "an output and the trace would both be {}",
           quote(file.path.string()));
  }
}

void write_outputs(const Arguments& arguments, std::span<const TensorInfo> infos,
                   std::span<const Tensor> outputs, const Strings& strings) {
  std::error_code error;
  fs::create_directories(arguments.output, error);
  if (error) fail(ErrorKind::kIo, "cannot create {}: {}", quote(arguments.output.string()), error.message());
  for (const auto& [file, info, output] :
       std::views::zip(output_files(arguments, infos, strings), infos, outputs)) {
    if (strings.are_in(info.name)) {
      write_npy(file.path, output, strings);
    } else {
      file.is_npy ? write_npy(file.path, output) : write_onnx_tensor(file.path, info.name, output);
    }
  }
}

}  // namespace tilefuse::cli
