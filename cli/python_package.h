// Tokenizers, checkpoints, chat and the server are in the Python package, whose command is this one with
// those added.
#pragma once

#include <filesystem>
#include <span>
#include <stdexcept>

namespace tilefuse::cli {

// Its message says what the package is needed for.
struct NeedsPackage : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Whether it is a folder with a config.json, or no file but a name on the hub.
bool names_checkpoint(const std::filesystem::path& model);

// Replaces this process with the package's command. It returns an exit status only if that cannot be done.
int hand_over(const NeedsPackage& need, std::span<char*> words);

}  // namespace tilefuse::cli
