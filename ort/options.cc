#include "ort/options.h"

#include <ranges>

#include "support/text_options.h"

namespace tilefuse::ort {
namespace {

// The host spells the provider's name in lower case.
constexpr std::string_view kPrefix = "ep.tilefuseexecutionprovider.";

Setters setters_of(Options& options) {
  Setters setters{{"threads", number_into(options.session.threads)}};
  // The compiler's other options would change a partition's inputs.
  for (const char* name : {"activations", "block_size", "fuse", "quantize", "split_k", "tensor_parallel"})
    setters[name] = [&options, name](std::string_view value) { set_option(options.compile, name, value); };
  setters["exclude"] = [&options](std::string_view patterns) {
    for (const auto pattern : std::views::split(patterns, ','))
      options.compile.quantize.exclude.emplace_back(std::string_view(pattern));
  };
  return setters;
}

}  // namespace

Options Options::of(const OrtSessionOptions* host) {
  OrtKeyValuePairs* entries = nullptr;
  Ort::ThrowOnError(Ort::GetApi().GetSessionOptionsConfigEntries(host, &entries));
  Options options;
  for (const auto& [key, value] : Ort::KeyValuePairs(entries).GetKeyValuePairs()) {
    if (key.starts_with(kPrefix)) apply_option(setters_of(options), key.substr(kPrefix.size()), value);
    if (key == "ep.context_enable" && value == "1")
      fail(ErrorKind::kUnsupported, "tilefuse cannot write an EPContext model");
  }
  return options;
}

}  // namespace tilefuse::ort
