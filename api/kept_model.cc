#include "api/kept_model.h"

#include <sys/mman.h>
#include <xxhash.h>

#include <mutex>

#include "support/error.h"
#include "support/text.h"

namespace tilefuse::api {
namespace {

uint64_t hash_of(const SharedBytes& content) {
  return XXH3_64bits(content.bytes.data(), content.bytes.size());
}

SharedBytes copy_of(std::span<const std::byte> bytes) {
  const auto copy = std::make_shared<const std::vector<std::byte>>(bytes.begin(), bytes.end());
  return {copy, *copy};
}

}  // namespace

KeptModel::KeptModel(const std::filesystem::path& path)
    : source_(frontend::ModelSource::of_file(path, std::bind_front(&KeptModel::open, this))) {}

KeptModel::KeptModel(std::span<const std::byte> bytes) : source_{"the model", copy_of(bytes)} {}

SharedBytes KeptModel::open(const std::filesystem::path& path) {
  if (const auto known = files_.find(path); known != files_.end()) return known->second.content;
  const SharedBytes content = mappings_.map(path);
  return files_.emplace(path, File{content, hash_of(content)}).first->second.content;
}

// By their contents, since a file that has lost its name cannot be asked when it was changed.
void KeptModel::check_unchanged() const {
  for (const auto& [path, file] : files_) {
    if (hash_of(file.content) != file.hash) fail_to_read(path, "it has changed since it was opened");
    // The pages would count as the process's memory until they are needed again.
    madvise(const_cast<std::byte*>(file.content.bytes.data()), file.content.bytes.size(), MADV_DONTNEED);
  }
}

Plan KeptModel::compile(const CompileOptions& options, frontend::ImportState& state) {
  const std::scoped_lock lock(mutex_);
  return compile_source(source_, options, state, {std::bind_front(&KeptModel::open, this), [&] {
                                                    check_unchanged();
                                                    return mappings_.paths();
                                                  }});
}

}  // namespace tilefuse::api
