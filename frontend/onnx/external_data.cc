#include "frontend/onnx/external_data.h"

#include <algorithm>

#include "support/error.h"
#include "support/text.h"

namespace tilefuse::frontend {
namespace {

namespace fs = std::filesystem;

bool lies_under(const fs::path& file, const fs::path& folder) {
  return std::ranges::mismatch(folder, file).in1 == folder.end();
}

// The path, then each link that it leads through, then the file, each in its real folder. It is empty if
// there is no such file.
std::vector<fs::path> follow_links(fs::path path) {
  std::vector<fs::path> chain;
  std::error_code error;
  while (fs::exists(path, error)) {  // Which a cycle of links does not.
    const fs::path folder = fs::canonical(path.parent_path(), error);
    chain.push_back(folder / path.filename());
    const fs::path target = fs::read_symlink(chain.back(), error);
    if (error) break;
    path = folder / target;
  }
  return chain;
}

// Hugging Face's cache keeps a file behind one or two links:
//
//   CACHE/REPOSITORY/snapshots/COMMIT/NAME -> CACHE/REPOSITORY/blobs/ETAG -> CACHE/blobs/XX/HASH
//
// The last folder is a store that all repositories share, so a file in it belongs only to those that link to
// it.
fs::path store_of(const fs::path& file) { return file.parent_path().parent_path(); }

bool is_in_shared_store(const fs::path& file) {
  std::error_code error;
  return fs::exists(store_of(file) / ".huggingface-shared-blobs", error);
}

// Whether `folder` lies in a snapshot, and the chain leads to a blob of that snapshot's repository.
bool leads_to_own_blob(const std::vector<fs::path>& chain, const fs::path& folder) {
  return std::ranges::any_of(chain, [&](const fs::path& blob) {
    const fs::path repository = blob.parent_path().parent_path();
    if (blob.parent_path().filename() != "blobs" || !lies_under(folder, repository / "snapshots"))
      return false;
    const fs::path& file = chain.back();
    std::error_code error;
    return blob == file || (is_in_shared_store(file) &&
                            fs::equivalent(store_of(file), repository.parent_path() / "blobs", error));
  });
}

}  // namespace

ExternalData ExternalData::beside(const fs::path& file) {
  ExternalData external;
  std::error_code error;
  const fs::path named = fs::absolute(file, error);
  external.add_folder(named.parent_path());
  // A model that is a link also has its data where it really lies. In the cache, that is its snapshot.
  const std::vector<fs::path> chain = follow_links(named);
  for (const fs::path& link : chain) {
    if (leads_to_own_blob(chain, link.parent_path())) external.add_folder(link.parent_path());
  }
  if (!chain.empty() && !is_in_shared_store(chain.back())) external.add_folder(chain.back().parent_path());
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
  const fs::path named = (holder == folders_.end() ? folders_.front() : *holder) / location;
  const std::vector<fs::path> chain = follow_links(named);
  fs::path file = fs::weakly_canonical(named, error);
  const auto owns_file = [&](const fs::path& folder) {
    return lies_under(file, folder) || leads_to_own_blob(chain, folder);
  };
  if (lies_under(fs::path(location).lexically_normal(), "..") || std::ranges::none_of(folders_, owns_file))
    fail(ErrorKind::kInvalidModel, "its data, {}, lies outside the model's folder", quote(location));
  return file;
}

SharedBytes ExternalData::read(const std::string& location, uint64_t offset, uint64_t length) {
  if (!files_.contains(location)) files_[location] = open_(resolve(location));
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
