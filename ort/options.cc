#include "ort/options.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <ranges>

#include "support/error.h"
#include "support/text.h"

namespace tilefuse::ort {
namespace {

// The host spells the provider's name in lower case.
constexpr std::string_view kPrefix = "ep.tilefuseexecutionprovider.";

int parse_threads(std::string_view text) {
  int threads = -1;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), threads);
  if (end != text.end() || threads < 0)
    fail(ErrorKind::kInvalidArgument, "the option 'threads' is {}, but must be a count", quote(text));
  return threads;
}

void set(Options& options, std::string_view name, std::string_view value) {
  // The others would change a partition's inputs.
  static const std::vector<std::string> names{"activations", "block_size", "exclude",         "fuse",
                                              "quantize",    "split_k",    "tensor_parallel", "threads"};
  if (!std::ranges::contains(names, name))
    fail(ErrorKind::kInvalidArgument, "there is no option {}; the options are {}", quote(name),
         quote_list(names));
  if (name == "threads") {
    options.session.threads = parse_threads(value);
  } else if (name == "exclude") {
    for (const auto pattern : std::views::split(value, ','))
      set_option(options.compile, name, std::string_view(pattern));
  } else {
    set_option(options.compile, name, value);
  }
}

}  // namespace

Options Options::of(const OrtSessionOptions* host) {
  OrtKeyValuePairs* entries = nullptr;
  Ort::ThrowOnError(Ort::GetApi().GetSessionOptionsConfigEntries(host, &entries));
  Options options;
  for (const auto& [key, value] : Ort::KeyValuePairs(entries).GetKeyValuePairs()) {
    if (key.starts_with(kPrefix)) set(options, std::string_view(key).substr(kPrefix.size()), value);
  }
  return options;
}

}  // namespace tilefuse::ort
