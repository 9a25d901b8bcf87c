#include "tilefuse/sequence.h"

#include <algorithm>
#include <ranges>

#include "ir/tensor.h"
#include "support/error.h"
#include "tilefuse/model_info.h"

namespace tilefuse {
namespace {

enum Column : size_t { kStart, kRank, kFirstSize };

void require_whole_bytes(ElementType type) {
  if (ir::is_sub_byte(type))
    fail(ErrorKind::kUnsupported, "a sequence of {} cannot be packed or unpacked", type);
}

auto rows_of(const Tensor& index) {
  return index.elements<int64_t>() | std::views::chunk(kSequenceIndexWidth);
}

}  // namespace

PackedSequence pack_sequence(ElementType type, std::span<const Tensor> items) {
  require_whole_bytes(type);
  const Tensor index(ElementType::kInt64, {std::ssize(items), kSequenceIndexWidth});
  int64_t total = 0;
  for (const auto [item, row] : std::views::zip(items, rows_of(index))) {
    if (item.type() != type)
      fail(ErrorKind::kInvalidArgument, "a sequence of {} has an item of {}", type, item.type());
    row[kStart] = total;
    row[kRank] = std::ssize(item.shape());
    std::fill(std::ranges::copy(item.shape(), row.begin() + kFirstSize).out, row.end(), 0);
    total += static_cast<int64_t>(item.element_count());
  }
  const Tensor data(type, {total});
  auto next = data.bytes().begin();
  for (const Tensor& item : items) next = std::ranges::copy(item.bytes(), next).out;
  return {data, index};
}

std::vector<Tensor> unpack_sequence(const PackedSequence& sequence) {
  const auto& [data, index] = sequence;
  require_whole_bytes(data.type());
  const auto require = [](bool holds) {
    if (!holds) fail(ErrorKind::kInvalidArgument, "a sequence's index does not describe its data");
  };
  require(index.type() == ElementType::kInt64 && index.shape().size() == 2 &&
          index.shape().back() == kSequenceIndexWidth);
  std::vector<Tensor> items;
  for (const auto row : rows_of(index)) {
    require(static_cast<size_t>(row[kRank]) <= ir::kMaxRank &&
            static_cast<size_t>(row[kStart]) <= data.element_count());
    const std::vector shape(row.begin() + kFirstSize, row.begin() + kFirstSize + row[kRank]);
    const std::span rest = data.bytes().subspan(ir::bytes_of(data.type(), row[kStart]));
    require(ir::byte_count(data.type(), ir::Extents(shape)) <= std::ssize(rest));
    const std::span bytes = items.emplace_back(data.type(), shape).bytes();
    std::ranges::copy(rest.first(bytes.size()), bytes.begin());
  }
  return items;
}

}  // namespace tilefuse
