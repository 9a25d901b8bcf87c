#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "support/memory.h"

namespace tilefuse::frontend {

// The files beside a model that hold its weights. Each is mapped once, and never copied.
class ExternalData {
 public:
  explicit ExternalData(std::filesystem::path model) : model_(std::move(model)) {}

  // Throws unless the file lies under the model's folder and holds the whole range.
  SharedBytes read(const std::string& location, uint64_t offset, uint64_t length);

 private:
  std::filesystem::path resolve(const std::string& location) const;

  std::filesystem::path model_;
  std::map<std::string, SharedBytes> files_;
};

}  // namespace tilefuse::frontend
