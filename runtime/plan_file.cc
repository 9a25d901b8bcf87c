#include "runtime/plan_file.h"

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

#include <array>
#include <bit>
#include <cstddef>
#include <cstring>
#include <map>

#include "support/error.h"
#include "support/files.h"
#include "support/text.h"

namespace tilefuse::runtime {
namespace {

static_assert(std::endian::native == std::endian::little,
              "plans are little-endian, and are mapped as they are");

// As in PNG, the high bit and the line ending show up a transfer in text mode.
constexpr std::string_view kMagic = "\x89TFUSE\r\n";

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

Header read_header(const SharedBytes& file) {
  if (file.bytes.empty()) refuse("the file is empty");
  if (!file.text().starts_with(kMagic)) refuse("it is not a tilefuse plan");
  if (file.bytes.size() < sizeof(Header)) refuse("the plan is cut short");
  Header header{};
  std::memcpy(&header, file.bytes.data(), sizeof header);
  if (header.header_checksum != header.own_checksum() || header.version == 0)
    refuse("the plan's header is damaged");
  if (header.version > kPlanFormatVersion) {
    refuse(
        fmt::format("the plan has format {}, and this release reads up to {}; upgrade tilefuse, or compile "
                    "the model again",
                    header.version, kPlanFormatVersion));
  }
  if (header.file_bytes != file.bytes.size()) {
    refuse(fmt::format("the plan is {}: it should have {} bytes, but has {}",
                       header.file_bytes > file.bytes.size() ? "cut short" : "damaged", header.file_bytes,
                       file.bytes.size()));
  }
  if (header.metadata_bytes > header.file_bytes || header.weights_offset() > header.file_bytes) {
    refuse("the plan's header is damaged");
  }
  return header;
}

LoadedPlan read_plan(const SharedBytes& file, const DeviceFinder& find_device, bool verify_weights) {
  const Header header = read_header(file);
  const SharedBytes metadata = file.slice(sizeof header, header.metadata_bytes);
  const SharedBytes weights =
      file.slice(header.weights_offset(), header.file_bytes - header.weights_offset());
  if (checksum(metadata) != header.metadata_checksum) refuse("the plan's metadata is damaged");
  if (verify_weights && checksum(weights) != header.weights_checksum)
    refuse("the plan's weights are damaged");
  try {
    return {decode_metadata(metadata.text(), weights, find_device), header.header_checksum};
  } catch (const Error& error) {
    // The shape rules blame a model, but here the plan is at fault.
    refuse(fmt::format("the plan cannot be used: {}", error.what()));
  }
}

struct Contents {
  Header header;
  std::string metadata;
  std::vector<std::span<const std::byte>> weights;  // With their padding.
};

Contents contents_of(const Shards& shards) {
  std::map<std::pair<const std::byte*, size_t>, uint64_t> offsets;
  std::vector<std::span<const std::byte>> pieces;
  uint64_t weights_bytes = 0;
  for (const auto weight : distinct_weights(shards)) {
    offsets[{weight.data(), weight.size()}] = weights_bytes;
    for (const auto piece : {weight, padding_after(weight.size())})
      weights_bytes += pieces.emplace_back(piece).size();
  }
  XXH3_state_t hash;
  XXH3_64bits_reset(&hash);
  for (const auto piece : pieces) XXH3_64bits_update(&hash, piece.data(), piece.size());

  std::string metadata = encode_metadata(shards, [&](const Weight& weight) {
    return offsets.at({weight.data.bytes.data(), weight.data.bytes.size()});
  });
  Header header{.version = kPlanFormatVersion,
                .metadata_bytes = metadata.size(),
                .metadata_checksum = XXH3_64bits(metadata.data(), metadata.size()),
                .weights_checksum = XXH3_64bits_digest(&hash)};
  kMagic.copy(header.magic.data(), header.magic.size());
  header.file_bytes = header.weights_offset() + weights_bytes;
  header.header_checksum = header.own_checksum();
  return {header, std::move(metadata), std::move(pieces)};
}

}  // namespace

bool is_plan_file(const std::filesystem::path& path) { return map_file(path).text().starts_with(kMagic); }

void save_plan(const Shards& shards, const std::filesystem::path& path) {
  const auto [header, metadata, weights] = contents_of(shards);
  AtomicFile file(path);
  file.write(std::as_bytes(std::span(&header, 1)));
  file.write(metadata);
  file.write(padding_after(sizeof header + metadata.size()));
  for (const auto piece : weights) file.write(piece);
  file.commit();
}

uint64_t checksum_of(const Shards& shards) { return contents_of(shards).header.header_checksum; }

LoadedPlan load_plan(const std::filesystem::path& path, const DeviceFinder& find_device,
                     bool verify_weights) {
  const SharedBytes file = map_file(path);
  return with_context(quote(path.string()), [&] { return read_plan(file, find_device, verify_weights); });
}

}  // namespace tilefuse::runtime
