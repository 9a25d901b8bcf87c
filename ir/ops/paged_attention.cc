#include "ir/ops/paged_attention.h"

#include <fmt/format.h>

#include <array>
#include <bit>

#include "ir/ops/attention.h"
#include "ir/ops/rotary.h"
#include "ir/quantization.h"
#include "ir/rounding.h"
#include "support/error.h"

namespace tilefuse::ir {
namespace {

using enum PagedAttention::Input;

constexpr std::array<std::string_view, kInputCount> kInputNames{"queries",  "keys",       "values",
                                                                "key pool", "value pool", "slot_mapping",
                                                                "seq_lens", "table_rows", "block_tables"};

using ScaleBytes = PagedAttention::ScaleBytes;

// Where one head keeps the key or the value of a slot.
TensorView pooled(const Evaluation& evaluation, size_t pool, int64_t head, PageTable::Slot slot) {
  const TensorView block = evaluation.inputs[pool].at({head, slot.block});
  return (pool == kKeyPool ? block.transposed(Axes{1, 0}) : block).at({slot.offset});
}

void store(const TensorView& row, bool is_key, const TensorView& stored) {
  if (stored.type != ElementType::kInt8) return copy_elements(row, stored);
  const int64_t length = row.count();
  const Tensor codes = Tensor::allocate(ElementType::kFloat32, {length});
  copy_elements(row, codes);
  auto* numbers = reinterpret_cast<float*>(codes.data);
  if (is_key) rotate_blocks(numbers, length, 1, 1);
  const auto scale = std::bit_cast<ScaleBytes>(round_to_int8(std::span(numbers, length)));
  copy_elements(codes, stored.narrowed(0, 0, length));
  copy_elements(TensorView::dense(stored.type, {std::ssize(scale)}, scale.data()),
                stored.narrowed(0, length, std::ssize(scale)));
}

void load(const TensorView& stored, bool is_key, const TensorView& row) {
  if (stored.type != ElementType::kInt8) return copy_elements(stored, row);
  const int64_t length = row.count();
  ScaleBytes scale{};
  copy_elements(stored.narrowed(0, length, std::ssize(scale)),
                TensorView::dense(stored.type, {std::ssize(scale)}, scale.data()));
  const Tensor values = Tensor::allocate(ElementType::kFloat32, {length});
  copy_elements(stored.narrowed(0, 0, length), values);
  auto* numbers = reinterpret_cast<float*>(values.data);
  for (float& number : std::span(numbers, length)) number *= std::bit_cast<float>(scale);
  if (is_key) rotate_blocks(numbers, length, 1, 1.0F / kRotationBlock);
  copy_elements(values, row);
}

// The queries or the keys, as they meet each other.
Tensor after_rotary(const PagedAttention& op, std::span<const TensorView> inputs, size_t input) {
  const TensorView& x = inputs[input];
  if (!op.has_rotary) return Tensor{x};
  Tensor turned = Tensor::allocate(x.type, x.shape);
  for (int64_t token = 0; token < x.shape[0]; ++token) {
    const std::array operands{x.at({token}), inputs[op.cosines_input()].at({token}),
                              inputs[op.cosines_input() + 1].at({token})};
    Rotary{op.is_interleaved}.evaluate({operands, std::array{turned.at({token})}});
  }
  return turned;
}

}  // namespace

Types PagedAttention::infer(Inference& inference) const {
  const std::span<const Type> inputs = inference.inputs(cosines_input() + (has_rotary ? 2 : 0));
  const bool has_codes =
      inputs[kKeyPool].element == ElementType::kInt8 && inputs[kValuePool].element == ElementType::kInt8;
  constexpr std::array<size_t, kInputCount> kRanks{4, 3, 3, 4, 4, 1, 1, 1, 2};
  for (size_t i = 0; i < kInputCount; ++i) {
    const bool suits = i < kSlots ? is_float32_or_half(inputs[i].element) || (i >= kKeyPool && has_codes)
                                  : inputs[i].element == ElementType::kInt64;
    if (!suits || inputs[i].rank() != kRanks[i])
      fail(ErrorKind::kInvalidModel, "its {} cannot be {}", kInputNames[i], inputs[i]);
  }
  const std::array arguments{inputs[kQueries].element, ElementType::kFloat32};
  if (window < 0 || context < 0 || !is_float(scores.infer(std::span(arguments).first(has_biases ? 2 : 1))))
    fail(ErrorKind::kInvalidModel, "its window or context is negative, or its scores are not floats");

  const auto require = [&](size_t input, const Shape& shape) {
    const std::string complaint =
        fmt::format("its {} is {}, but must be {}", kInputNames[input], inputs[input], format_shape(shape));
    for (size_t axis = 0; axis < shape.size(); ++axis)
      inference.require_equal(inputs[input].shape[axis], shape[axis], complaint);
  };
  const Shape& queries = inputs[kQueries].shape;
  const Shape& pool = inputs[kKeyPool].shape;
  const Size& tokens = queries[0];
  const Size& heads = queries[1];
  const Size& width = inputs[kValues].shape[2];
  const Size stored = inputs[kSlots].shape[0] == 0 ? 0 : tokens;
  require(kKeys, {stored, heads, queries[3]});
  require(kValues, {stored, heads, width});
  require(kSlots, {stored});
  require(kKeyPool, {heads, pool[1], stored_length(inputs[kKeyPool].element, queries[3]), pool[3]});
  require(kValuePool, {heads, pool[1], pool[3], stored_length(inputs[kValuePool].element, width)});
  for (const size_t input : {kLengths, kTableRows}) require(input, {tokens});
  for (size_t input = kInputCount; input < cosines_input(); ++input) {
    Type wanted{ElementType::kFloat32, {heads, queries[2]}};
    if (has_biases && input == kInputCount)
      wanted.shape.emplace_back(
          std::max<int64_t>(inputs[input].rank() == 3 ? inputs[input].shape[2].constant_term() : 0, 1));
    if (inputs[input] != wanted)
      fail(ErrorKind::kInvalidModel, "its biases or sinks are {}, but must be {}", inputs[input], wanted);
  }
  if (has_rotary) {
    const Type& cosines = inputs[cosines_input()];
    const int64_t angles = cosines.rank() == 2 ? cosines.shape[1].constant_term() : 0;
    if (cosines != Type{ElementType::kFloat32, {tokens, angles / 2 * 2}} || inputs.back() != cosines)
      fail(ErrorKind::kInvalidModel, "{} cannot be turned by {} and {}", inputs[kQueries], cosines,
           inputs.back());
    inference.require_at_most(angles, queries[3], "it turns more values than a head has");
  }
  return {{inputs[kValues].element, {tokens, heads, queries[2], width}}};
}

// A part of the heads reads and writes only its own part of the pools.
bool PagedAttention::map_axis(AxisMap& map) const {
  if (map.axis() != 1 && map.axis() != 2) return false;
  for (size_t input = kInputCount; input < cosines_input(); ++input) map.link(input, map.axis() - 1);
  if (map.axis() == 2) return map.link(kQueries, 2);
  return map.link(kQueries, 1) && map.link(kKeys, 1) && map.link(kValues, 1) && map.link(kKeyPool, 0) &&
         map.link(kValuePool, 0);
}

void PagedAttention::evaluate(const Evaluation& evaluation) const {
  const std::span<const TensorView> inputs = evaluation.inputs;
  const PageTable table(*this, inputs);
  const Tensor queries = after_rotary(*this, inputs, kQueries);
  const Tensor new_keys = after_rotary(*this, inputs, kKeys);
  for_each_index(inputs[kKeys].shape.first(2), [&](const Extents& index) {
    const std::optional<PageTable::Slot> slot = table.own_slot(index[0]);
    if (!slot) return;
    store(new_keys.at(index), /*is_key=*/true, pooled(evaluation, kKeyPool, index[1], *slot));
    store(inputs[kValues].at(index), /*is_key=*/false, pooled(evaluation, kValuePool, index[1], *slot));
  });

  for_each_index(inputs[kQueries].shape.first(2), [&](const Extents& index) {
    const PageTable::Positions seen = table.seen_by(index[0]);
    const auto collect = [&](size_t pool, size_t like) {
      Tensor rows = Tensor::allocate(inputs[like].type, {seen.end - seen.begin, inputs[like].shape.back()});
      for (int64_t row = 0; row < rows.shape[0]; ++row) {
        const PageTable::Slot slot = table.slot_of(table.sequence_of(index[0]), seen.begin + row);
        load(pooled(evaluation, pool, index[1], slot), pool == kKeyPool, rows.at({row}));
      }
      return rows;
    };
    const Tensor keys = collect(kKeyPool, kQueries);
    const Tensor values = collect(kValuePool, kValues);
    std::vector<TensorView> operands{queries.at(index), keys.transposed(Axes{1, 0}), values};
    const int64_t members = inputs[kQueries].shape[2];
    const Tensor biases = Tensor::allocate(ElementType::kFloat32, {members, has_biases ? keys.shape[0] : 0});
    for_each_index(biases.shape, [&](const Extents& at) {
      const TensorView& all = inputs[kInputCount];
      biases.set(at,
                 all.get({index[1], at[0], bias_position(seen.end - 1, seen.begin + at[1], all.shape[2])}));
    });
    if (has_biases) operands.push_back(biases);
    if (has_sinks) operands.push_back(inputs[sinks_input()].narrowed(0, index[1], 1).transposed(Axes{1, 0}));
    Attention{.scores = scores, .query_scale = scale, .has_sinks = has_sinks}.evaluate(
        {operands, std::array{evaluation.output().at(index)}});
  });
}

PageTable::PageTable(const PagedAttention& op, std::span<const TensorView> inputs)
    : inputs_(inputs),
      window_(op.window),
      blocks_(inputs[kKeyPool].shape[1]),
      block_size_(inputs[kKeyPool].shape[3]),
      longest_(static_cast<int64_t>(
          std::min<Integer>(op.context, Integer{inputs[kTables].shape[1]} * block_size_))) {}

int64_t PageTable::read(PagedAttention::Input input, int64_t offset, int64_t least, int64_t most) const {
  const int64_t value = reinterpret_cast<const int64_t*>(inputs_[input].data)[offset];
  if (value < least || value > most) refuse(input, value, least, most);
  return value;
}

void PageTable::refuse(PagedAttention::Input input, int64_t value, int64_t least, int64_t most) {
  fail(ErrorKind::kInvalidArgument, "{} holds {}, which is out of the range from {} to {}",
       kInputNames[input], value, least, most);
}

std::optional<PageTable::Slot> PageTable::own_slot(int64_t token) const {
  const int64_t slot = read(kSlots, token * inputs_[kSlots].strides[0], -1, blocks_ * block_size_ - 1);
  return slot < 0 ? std::nullopt : std::optional(Slot{slot / block_size_, slot % block_size_});
}

PageTable::Positions PageTable::seen_by(int64_t token) const {
  const int64_t length = read(kLengths, token * inputs_[kLengths].strides[0], 0, longest_);
  return {window_ > 0 ? std::max<int64_t>(length - window_, 0) : 0, length};
}

int64_t PageTable::sequence_of(int64_t token) const {
  return read(kTableRows, token * inputs_[kTableRows].strides[0], 0, inputs_[kTables].shape[0] - 1);
}

PageTable::Slot PageTable::slot_of(int64_t sequence, int64_t position) const {
  const Extents& strides = inputs_[kTables].strides;
  return {read(kTables, sequence * strides[0] + position / block_size_ * strides[1], 0, blocks_ - 1),
          position % block_size_};
}

}  // namespace tilefuse::ir
