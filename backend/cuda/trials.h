// Paths that are not the default until they have been measured on a GPU, and the log that says which were
// taken. See docs/cuda.md.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace tilefuse::cuda {

struct Trials {
  // From TILEFUSE_CUDA_TRY. Throws kInvalidArgument for a word that it does not know.
  static Trials from_environment();

  // Each of these is taken where it is expected to win.
  bool cudnn = false;
  bool dots = false;
  bool fp8 = false;
  bool split_k = false;
  bool unpack = false;

  // These two are taken wherever they can be, so that the kit can time them.
  bool library = false;
  std::optional<size_t> tiling;  // Of the tiled kernel, counted from the one that it would choose.
};

// Appends a line of JSON to the file that TILEFUSE_CUDA_LOG names, if any. `details` gives further members.
void log_choice(std::string_view kernel, const std::function<std::string()>& details = {});

}  // namespace tilefuse::cuda
