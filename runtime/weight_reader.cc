#include "runtime/weight_reader.h"

#include <xxhash.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <mutex>
#include <set>
#include <thread>

#include "support/address_space.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::runtime {
namespace {

// The memory's bandwidth bounds the copy, so more would gain little.
constexpr size_t kMostThreads = 8;

// These are plain threads, since a process that has used TBB cannot pass it on to the children that it forks.
void for_each_in_parallel(std::span<const size_t> items, size_t threads, const auto& body) {
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < items.size(); i = next++) body(items[i]);
  };
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < std::min(threads, items.size())) helpers.push_back(std::async(work));
  work();
  for (std::future<void>& helper : helpers) helper.get();
}

}  // namespace

WeightReader::WeightReader(InputFile file, SharedBytes memory, BlockChecksums checksums)
    : memory_(std::move(memory)),
      checksums_(std::move(checksums)),
      file_(std::move(file)),
      is_read_(checksums_.values.size()) {}

void WeightReader::read(std::span<const Plan> plans, int threads) {
  const std::scoped_lock lock(mutex_);
  if (!file_) return;
  const std::vector<size_t> blocks = missing_blocks(plans);
  for (const size_t block : blocks) commit_memory(memory_of(block));
  const size_t wanted = threads > 0 ? threads : std::thread::hardware_concurrency();
  for_each_in_parallel(blocks, std::min(wanted, kMostThreads),
                       [&](size_t block) { read_block(*file_, block); });
  for (const size_t block : blocks) is_read_[block] = true;
  if (!std::ranges::contains(is_read_, false)) file_.reset();
}

std::vector<size_t> WeightReader::missing_blocks(std::span<const Plan> plans) const {
  std::set<size_t> blocks;
  for (const std::span<const std::byte> weight : distinct_weights(plans)) {
    if (weight.empty()) continue;
    const size_t first = weight.data() - memory_.bytes.data();
    const size_t last = first + weight.size() - 1;
    for (size_t block = first / checksums_.block_bytes; block <= last / checksums_.block_bytes; ++block) {
      if (!is_read_[block]) blocks.insert(block);
    }
  }
  return {blocks.begin(), blocks.end()};
}

std::span<std::byte> WeightReader::memory_of(size_t block) const {
  const std::span<const std::byte> rest = memory_.bytes.subspan(block * checksums_.block_bytes);
  return {const_cast<std::byte*>(rest.data()), std::min(rest.size(), checksums_.block_bytes)};
}

// A block is hashed while the copy is still in the cache.
void WeightReader::read_block(const InputFile& file, size_t block) const {
  const std::span<std::byte> bytes = memory_of(block);
  file.read(file.size() - memory_.bytes.size() + block * checksums_.block_bytes, bytes);
  if (XXH3_64bits(bytes.data(), bytes.size()) == checksums_.values[block]) return;
  file.check_unchanged();
  fail(ErrorKind::kInvalidPlan, "{}: the plan's weights are damaged", quote(file.path().string()));
}

}  // namespace tilefuse::runtime
