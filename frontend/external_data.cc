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

ExternalData ExternalData::beside(const fs::path& file) {
  // The Hugging Face cache links a model and its data to blobs in another folder, so both the folder
  // that the model was named in and the one that it really lies in count.
  ExternalData external;
  std::error_code error;
  external.add_folder(fs::absolute(file, error).parent_path());
  external.add_folder(fs::canonical(file, error).parent_path());
  return external;
}

void ExternalData::add_folder(const fs::path& folder) {
  std::error_code error;
  if (fs::path real = fs::canonical(folder, error); !error) folders_.push_back(std::move(real));
}

fs::path ExternalData::resolve(const std::string& location) const {
  if (folders_.empty())
    fail(ErrorKind::kInvalidArgument, "its data is in {}, but there is no folder to look for that in",
         quote(location));
  std::error_code error;
  const auto holder = std::ranges::find_if(
      folders_, [&](const fs::path& folder) { return fs::exists(folder / location, error); });
  fs::path file =
      fs::weakly_canonical((holder == folders_.end() ? folders_.front() : *holder) / location, error);
  if (std::ranges::none_of(folders_, [&](const fs::path& folder) { return lies_under(file, folder); }))
    fail(ErrorKind::kInvalidModel, "its data, {}, lies outside the model's folder", quote(location));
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
