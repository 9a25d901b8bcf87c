#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "support/files.h"

namespace tilefuse::frontend {

// The files beside a model that hold its weights. Each is opened once, and its tensors share its bytes.
class ExternalData {
 public:
  static ExternalData beside(const std::filesystem::path& file);

  // Files are looked for under each folder in turn.
  void add_folder(const std::filesystem::path& folder);
  void add_file(const std::string& location, SharedBytes content) { files_[location] = std::move(content); }
  void open_with(FileOpener open) { open_ = std::move(open); }

  // Throws unless the file lies under one of the folders, and holds the whole range.
  SharedBytes read(const std::string& location, uint64_t offset, uint64_t length);

 private:
  std::filesystem::path resolve(const std::string& location) const;

  std::vector<std::filesystem::path> folders_;
  std::map<std::string, SharedBytes> files_;
  FileOpener open_ = read_file;
};

}  // namespace tilefuse::frontend
