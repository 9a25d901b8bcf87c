#include "backend/cuda/trials.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <ranges>

#include "support/error.h"
#include "support/text.h"

namespace tilefuse::cuda {
namespace {

using Path = std::pair<std::string_view, bool Trials::*>;

constexpr std::array kPaths{Path{"cudnn", &Trials::cudnn}, Path{"dots", &Trials::dots},
                            Path{"fp8", &Trials::fp8}, Path{"split_k", &Trials::split_k},
                            Path{"unpack", &Trials::unpack}};

// Gives false for an unknown word.
bool add(Trials& trials, std::string_view word) {
  constexpr std::string_view kTiling = "tiling=";
  if (word.starts_with(kTiling)) {
    trials.tiling = to_number<size_t>(word.substr(kTiling.size()));
    return trials.tiling.has_value();
  }
  if (word == "library") return trials.library = true;
  for (const auto& [name, flag] : kPaths) trials.*flag |= word == name || word == "all";
  return word.empty() || word == "all" || std::ranges::contains(kPaths, word, &Path::first);
}

}  // namespace

Trials Trials::from_environment() {
  const char* words = std::getenv("TILEFUSE_CUDA_TRY");
  Trials trials;
  for (const auto word : std::string_view(words ? words : "") | std::views::split(',')) {
    if (!add(trials, std::string_view(word))) {
      fail(ErrorKind::kInvalidArgument, "TILEFUSE_CUDA_TRY has {}, but takes {}, all, library and tiling=N",
           quote(std::string_view(word)), fmt::join(kPaths | std::views::keys, ", "));
    }
  }
  return trials;
}

void log_choice(std::string_view kernel, const std::function<std::string()>& details) {
  const char* path = std::getenv("TILEFUSE_CUDA_LOG");
  if (!path) return;
  std::ofstream file(path, std::ios::app);
  file << fmt::format("{{\"kernel\": \"{}\"{}}}\n", kernel, details ? ", " + details() : "") << std::flush;
  if (!file) fail(ErrorKind::kIo, "cannot write to {}, which TILEFUSE_CUDA_LOG names", quote(path));
}

}  // namespace tilefuse::cuda
