#include "ort/options.h"

#include <map>
#include <ranges>

#include "support/text_options.h"

namespace tilefuse::ort {
namespace {

// The host spells the provider's name in lower case.
constexpr std::string_view kPrefix = "ep.tilefuseexecutionprovider.";

Setters setters_of(Options& options) {
  Setters setters{{"threads", number_into(options.session.threads)},
                  {"cache_dir", [&](std::string_view text) { options.cache_folder = text; }},
                  {"take_all", flag_into(options.takes_all)}};
  for (const OptionInfo& option : compile_options()) {
    if (!option.is_in_plugin) continue;
    // The host keeps one value for a name, so a list comes with commas.
    setters[std::string(option.name)] = [&options, option](std::string_view text) {
      options.compile_text += fmt::format("{}={}\n", option.name, text);
      if (option.kind != OptionInfo::Kind::kList) return set_option(options.compile, option.name, text);
      for (const auto item : std::views::split(text, ','))
        set_option(options.compile, option.name, std::string_view(item));
    };
  }
  return setters;
}

}  // namespace

Options Options::of(const OrtSessionOptions* host) {
  OrtKeyValuePairs* entries = nullptr;
  Ort::ThrowOnError(Ort::GetApi().GetSessionOptionsConfigEntries(host, &entries));
  Options options;
  for (const auto& [key, value] : std::ranges::to<std::map>(Ort::KeyValuePairs(entries).GetKeyValuePairs())) {
    if (key.starts_with(kPrefix)) apply_option(setters_of(options), key.substr(kPrefix.size()), value);
    if (key == "ep.context_enable" && value == "1")
      fail(ErrorKind::kUnsupported, "tilefuse cannot write an EPContext model");
  }
  return options;
}

}  // namespace tilefuse::ort
