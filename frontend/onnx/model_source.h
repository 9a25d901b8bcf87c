#pragma once

#include <filesystem>
#include <string>

#include "frontend/onnx/external_data.h"
#include "support/extension.h"
#include "support/files.h"
#include "support/text.h"

namespace tilefuse::frontend {

// A model that has not been parsed yet.
struct ModelSource {
  static ModelSource of_file(const std::filesystem::path& path, const FileOpener& open = read_file) {
    const bool is_text = has_extension(path, ".onnxtxt") || has_extension(path, ".onnxtext");
    return {quote(path.string()), open(path), ExternalData::beside(path), is_text, path};
  }

  std::string name;  // For messages.
  SharedBytes content;
  ExternalData external;
  bool is_text = false;             // Whether it is in ONNX's text syntax.
  std::filesystem::path path = {};  // Empty if it came from memory.
};

}  // namespace tilefuse::frontend
