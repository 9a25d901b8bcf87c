#include "frontend/external_data.h"

#include <algorithm>

#include "support/error.h"
#include "support/files.h"
#include "support/text.h"

namespace tilefuse::frontend {
namespace {

namespace fs = std::filesystem;

bool lies_under(const fs::path& file, const fs::path& folder) {
  return std::ranges::mismatch(folder, file).in1 == folder.end();
}

}  // namespace

fs::path ExternalData::resolve(const std::string& location) const {
  // The Hugging Face cache links a model and its data to blobs in another folder, so both the folder
  // that the model was named in and the one that it really lies in count.
  std::error_code error;
  const fs::path named_folder = fs::canonical(fs::absolute(model_).parent_path(), error);
  const fs::path real_folder = fs::canonical(model_, error).parent_path();
  fs::path file = fs::weakly_canonical(named_folder / location, error);
  if (!fs::exists(file, error) && fs::exists(real_folder / location, error)) {
    file = fs::canonical(real_folder / location, error);
  }
  if (named_folder.empty() || real_folder.empty() ||
      !(lies_under(file, named_folder) || lies_under(file, real_folder))) {
    fail(ErrorKind::kInvalidModel, "its data, {}, lies outside the model's folder", quote(location));
  }
  return file;
}

SharedBytes ExternalData::read(const std::string& location, uint64_t offset, uint64_t length) {
  if (!files_.contains(location)) files_[location] = map_file(resolve(location));
  const SharedBytes& file = files_[location];
  const uint64_t size = file.bytes.size();
  if (offset > size || length > size - offset) {
    fail(ErrorKind::kInvalidModel,
         "it needs {} bytes at offset {} of {}, which has only {}; is the file cut short?", length, offset,
         quote(location), size);
  }
  return file.slice(offset, length);
}

}  // namespace tilefuse::frontend
