#include "runtime/plan_file.h"

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstring>
#include <map>

#include "support/address_space.h"
#include "support/atomic_file.h"
#include "support/error.h"
#include "support/files.h"
#include "support/text.h"

namespace tilefuse::runtime {
namespace {

static_assert(std::endian::native == std::endian::little,
              "plans are little-endian, and are read as they are");

constexpr std::string_view kMagic = kPlanFiles.magic;

// Each block of the weights has a checksum of its own, so threads can share the reading, and a rank can
// leave out the blocks of the others. A block fills one huge page.
constexpr uint64_t kBlockBytes = 2 << 20;

struct Header {
  std::array<char, 8> magic;
  uint32_t version;
  uint32_t reserved;
  uint64_t file_bytes;
  uint64_t metadata_bytes;
  uint64_t metadata_checksum;
  uint64_t weights_checksum;
  uint64_t header_checksum;  // Of the fields before it.

  uint64_t own_checksum() const { return XXH3_64bits(this, offsetof(Header, header_checksum)); }
  uint64_t weights_offset() const {
    return round_up(static_cast<int64_t>(sizeof(Header) + metadata_bytes), kAlignment);
  }
};
static_assert(sizeof(Header) == 56);

uint64_t checksum(const SharedBytes& data) { return XXH3_64bits(data.bytes.data(), data.bytes.size()); }

std::span<const std::byte> padding_after(size_t size) {
  static constexpr std::array<std::byte, kAlignment> kZeros{};
  return std::span(kZeros).first(-size % kAlignment);
}

[[noreturn]] void refuse(std::string_view why) { fail(ErrorKind::kInvalidPlan, "{}", why); }

Header read_header(const InputFile& file) {
  const SharedBytes start = file.read(0, std::min(file.size(), sizeof(Header)));
  if (start.bytes.empty()) refuse("the file is empty");
  if (!start.text().starts_with(kMagic)) refuse("it is not a tilefuse plan");
  if (start.bytes.size() < sizeof(Header)) refuse("the plan is cut short");
  Header header{};
  std::memcpy(&header, start.bytes.data(), sizeof header);
  if (header.header_checksum != header.own_checksum() || header.version == 0)
    refuse("the plan's header is damaged");
  if (header.version > kPlanFormatVersion) {
    refuse(
        fmt::format("the plan has format {}, and this release reads up to {}; upgrade tilefuse, or compile "
                    "the model again",
                    header.version, kPlanFormatVersion));
  }
  if (header.file_bytes != file.size()) {
    refuse(fmt::format("the plan is {}: it should have {} bytes, but has {}",
                       header.file_bytes > file.size() ? "cut short" : "damaged", header.file_bytes,
                       file.size()));
  }
  if (header.metadata_bytes > header.file_bytes || header.weights_offset() > header.file_bytes) {
    refuse("the plan's header is damaged");
  }
  return header;
}

BlockChecksums checksums_of(const Header& header, std::vector<uint64_t> of_blocks) {
  const uint64_t bytes = header.file_bytes - header.weights_offset();
  // Where a plan lists none, its weights are one block.
  if (of_blocks.empty() && bytes > 0) return {bytes, {header.weights_checksum}};
  if (std::ssize(of_blocks) != ceil_div(static_cast<int64_t>(bytes), kBlockBytes))
    refuse("its checksums do not cover its weights");
  return {kBlockBytes, std::move(of_blocks)};
}

LoadedPlan read_plan(InputFile file, const DeviceFinder& find_device) {
  const Header header = read_header(file);
  const SharedBytes metadata = file.read(sizeof header, header.metadata_bytes);
  if (checksum(metadata) != header.metadata_checksum) refuse("the plan's metadata is damaged");
  const uint64_t weights_bytes = header.file_bytes - header.weights_offset();
  const std::shared_ptr<std::byte> addresses = reserve_addresses(static_cast<int64_t>(weights_bytes));
  const SharedBytes weights{addresses, {addresses.get(), weights_bytes}};
  try {
    auto [shards, model, block_checksums] = decode_metadata(metadata.text(), weights, find_device);
    return {std::move(shards), std::move(model), header.header_checksum,
            std::make_shared<WeightReader>(std::move(file), weights,
                                           checksums_of(header, std::move(block_checksums)))};
  } catch (const Error& error) {
    // The shape rules blame a model, but here the plan is at fault.
    refuse(fmt::format("the plan cannot be used: {}", error.what()));
  }
}

using Pieces = std::vector<std::span<const std::byte>>;

// Those that several ranks read come first. Scattered among one rank's, they would make the others read that
// rank's blocks too.
Pieces weights_in_file_order(const Shards& shards) {
  std::map<const std::byte*, int> readers;
  for (const Plan& shard : shards) {
    for (const auto weight : distinct_weights({&shard, 1})) ++readers[weight.data()];
  }
  Pieces weights = distinct_weights(shards);
  std::ranges::stable_partition(weights,
                                [&](auto weight) { return !weight.empty() && readers[weight.data()] > 1; });
  return weights;
}

struct Checksums {
  uint64_t whole;
  std::vector<uint64_t> blocks;
};

Checksums hash_weights(const Pieces& pieces) {
  XXH3_state_t whole;
  XXH3_state_t block;
  XXH3_64bits_reset(&whole);
  std::vector<uint64_t> blocks;
  uint64_t done = 0;
  for (std::span<const std::byte> piece : pieces) {
    while (!piece.empty()) {
      if (done % kBlockBytes == 0) {
        XXH3_64bits_reset(&block);
        blocks.emplace_back();
      }
      const size_t size = std::min(piece.size(), kBlockBytes - done % kBlockBytes);
      for (XXH3_state_t* hash : {&whole, &block}) XXH3_64bits_update(hash, piece.data(), size);
      blocks.back() = XXH3_64bits_digest(&block);
      piece = piece.subspan(size);
      done += size;
    }
  }
  return {XXH3_64bits_digest(&whole), std::move(blocks)};
}

struct Contents {
  Header header;
  std::string metadata;
  Pieces weights;  // With their padding.
};

Contents contents_of(const Shards& shards, const ModelInfo& model) {
  std::map<std::pair<const std::byte*, size_t>, uint64_t> offsets;
  Pieces pieces;
  uint64_t weights_bytes = 0;
  for (const auto weight : weights_in_file_order(shards)) {
    offsets[{weight.data(), weight.size()}] = weights_bytes;
    for (const auto piece : {weight, padding_after(weight.size())})
      weights_bytes += pieces.emplace_back(piece).size();
  }
  const Checksums checksums = hash_weights(pieces);
  const auto offset_of = [&](const Weight& weight) {
    return offsets.at({weight.data.bytes.data(), weight.data.bytes.size()});
  };
  std::string metadata = encode_metadata(shards, model, offset_of, checksums.blocks);
  Header header{.version = kPlanFormatVersion,
                .metadata_bytes = metadata.size(),
                .metadata_checksum = XXH3_64bits(metadata.data(), metadata.size()),
                .weights_checksum = checksums.whole};
  kMagic.copy(header.magic.data(), header.magic.size());
  header.file_bytes = header.weights_offset() + weights_bytes;
  header.header_checksum = header.own_checksum();
  return {header, std::move(metadata), std::move(pieces)};
}

}  // namespace

bool is_plan_file(const std::filesystem::path& path) { return file_starts_with(path, kMagic); }

void save_plan(const Shards& shards, const ModelInfo& model, const std::filesystem::path& path) {
  const auto [header, metadata, weights] = contents_of(shards, model);
  AtomicFile file(path);
  file.write(std::as_bytes(std::span(&header, 1)));
  file.write(metadata);
  file.write(padding_after(sizeof header + metadata.size()));
  for (const auto piece : weights) file.write(piece);
  file.commit();
}

uint64_t checksum_of(const Shards& shards, const ModelInfo& model) {
  return contents_of(shards, model).header.header_checksum;
}

int64_t file_bytes_of(const Shards& shards, const ModelInfo& model) {
  return static_cast<int64_t>(contents_of(shards, model).header.file_bytes);
}

LoadedPlan load_plan(const std::filesystem::path& path, const DeviceFinder& find_device) {
  InputFile file(path);
  return with_context(quote(path.string()), [&] { return read_plan(std::move(file), find_device); });
}

}  // namespace tilefuse::runtime
