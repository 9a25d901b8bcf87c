#pragma once

#include <strings.h>

#include <filesystem>
#include <string>

#include "frontend/onnx/external_data.h"
#include "support/files.h"
#include "support/text.h"

namespace tilefuse::frontend {

// A model that has not been parsed yet.
struct ModelSource {
  static ModelSource of_file(const std::filesystem::path& path, const FileOpener& open = read_file) {
    const std::string extension = path.extension();
    const bool is_text =
        strcasecmp(extension.c_str(), ".onnxtxt") == 0 || strcasecmp(extension.c_str(), ".onnxtext") == 0;
    return {quote(path.string()), open(path), ExternalData::beside(path), is_text};
  }

  std::string name;  // For messages.
  SharedBytes content;
  ExternalData external;
  bool is_text = false;  // Whether it is in ONNX's text syntax.
};

}  // namespace tilefuse::frontend
