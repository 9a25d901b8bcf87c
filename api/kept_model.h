#pragma once

#include <filesystem>
#include <map>
#include <span>

#include "api/compiling.h"
#include "support/forks.h"
#include "support/mapped_files.h"

namespace tilefuse::api {

// A model that may be compiled again at any later time. Its files stay mapped, which takes no memory of the
// process's own, and outlives their names.
class KeptModel {
 public:
  explicit KeptModel(const std::filesystem::path& path);
  explicit KeptModel(std::span<const std::byte> bytes);

  // Throws kIo if a file no longer holds what it first did.
  Plan compile(const CompileOptions& options, frontend::ImportState& state);

 private:
  struct File {
    SharedBytes content;
    uint64_t hash;
  };

  SharedBytes open(const std::filesystem::path& path);
  void check_unchanged() const;

  ForkSafeMutex mutex_;
  MappedFiles mappings_;
  std::map<std::filesystem::path, File> files_;
  frontend::ModelSource source_;
};

}  // namespace tilefuse::api
