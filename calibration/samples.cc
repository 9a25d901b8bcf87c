#include "calibration/samples.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <random>
#include <ranges>

#include "ir/ops/indexing.h"
#include "ir/ops/views.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::calibration {
namespace {

using ir::Tensor;

constexpr const char* kTokens = "input_ids";
constexpr const char* kMask = "attention_mask";
constexpr const char* kPositions = "position_ids";
constexpr const char* kTypes = "token_type_ids";

bool has_a_value_for_each_token(std::string_view name) {
  return name == kTokens || name == kMask || name == kPositions || name == kTypes;
}

bool is_past(std::string_view name) { return name.starts_with("past") || name == "use_cache_branch"; }

std::optional<int64_t> rows_indexed_by(const ir::Value& indices, int reach) {
  for (const auto& [node, operand] : indices.uses()) {
    const auto* gather = node->op().as<ir::Gather>();
    if (gather && operand == 1 && is_float(node->output()->element()))
      return node->input(0)->shape()[gather->axis].constant();
    if (reach == 0 || !is_integer(node->output()->element())) continue;
    if (const std::optional<int64_t> rows = rows_indexed_by(*node->output(), reach - 1)) return rows;
  }
  return std::nullopt;
}

std::span<const double> doubles_in(const Tensor& dense) {
  return {reinterpret_cast<const double*>(dense.data), static_cast<size_t>(dense.count())};
}

Tensor convert(const std::string& name, Tensor tensor, const ir::Type& wanted) {
  if (tensor.rank() + 1 == wanted.rank()) {
    ir::Extents shape{1};
    for (const int64_t size : tensor.shape) shape.push_back(size);
    tensor = {tensor.broadcast_to(shape), tensor.owner};
  }
  const bool is_same_kind = is_float(tensor.type) == is_float(wanted.element) || name == kMask;
  if (!is_same_kind || tensor.rank() != wanted.rank() || (tensor.count() == 0 && !is_past(name))) {
    fail(ErrorKind::kInvalidArgument, "input {} is {}{}, but the model takes {}", quote(name), tensor.type,
         format_list(tensor.shape), wanted);
  }
  Tensor converted = tensor.cast(wanted.element);
  const Tensor before = tensor.cast(ElementType::kFloat64);
  const Tensor after = converted.cast(ElementType::kFloat64);
  for (const auto [given, kept] : std::views::zip(doubles_in(before), doubles_in(after))) {
    const bool is_masked = given == -INFINITY && name.contains("mask");
    if (is_float(wanted.element) ? std::isfinite(kept) || is_masked : given == kept) continue;
    fail(ErrorKind::kInvalidArgument, "input {} holds {}, which is no finite {}", quote(name),
         std::isnan(given) ? "NaN" : fmt::to_string(given), wanted.element);
  }
  return converted;
}

NamedTensors narrowed(NamedTensors all, size_t axis, int64_t start, int64_t size) {
  for (Tensor& tensor : std::views::values(all)) tensor = {tensor.narrowed(axis, start, size), tensor.owner};
  return all;
}

// Of [batch, heads, positions, width]. Heads and a width that are symbols are those of what it is joined
// with.
ir::Extents empty_past(const ir::Value& past, int64_t batch) {
  constexpr size_t kPositionAxis = 2;
  ir::Extents shape;
  for (size_t axis = 0; axis < past.rank(); ++axis) {
    std::optional<int64_t> size = past.shape()[axis].constant();
    for (const ir::Use& use : past.uses()) {
      for (const ir::Value* other : use.node->inputs()) {
        if (!size && axis != kPositionAxis && other->rank() == past.rank())
          size = other->shape()[axis].constant();
      }
    }
    shape.push_back(size.value_or(axis == 0 ? batch : 0));
  }
  return shape;
}

// What the input holds at the start of a sequence with no padding.
Tensor implied(const ir::Port& port, const ir::Extents& shape) {
  const Tensor tensor = Tensor::allocate(port.type.element, shape);
  ir::for_each_index(shape, [&](const ir::Extents& index) {
    tensor.set(index, ir::Scalar::integer(port.name == kPositions ? index.back()
                                          : port.name == kMask    ? 1
                                                                  : 0));
  });
  return tensor;
}

}  // namespace

int64_t Sample::length() const {
  constexpr int64_t kElementsOfToken = 512;
  if (!tokens.empty()) return std::ssize(tokens);
  int64_t length = 0;
  for (const Tensor& input : inputs)
    length += is_float(input.type) ? ceil_div(input.count(), kElementsOfToken) : input.count();
  return std::clamp<int64_t>(length, 1, kMostTokens);
}

std::span<const Sample> leading(std::span<const Sample> samples, int64_t length) {
  size_t count = 0;
  for (; count < samples.size() && length > 0; ++count) length -= samples[count].length();
  return samples.first(count);
}

SampleReader::SampleReader(const ir::Graph& model) : model_(model), signature_(model.signature()) {
  constexpr int kReach = 4;
  const ir::Port* tokens = port_named(kTokens);
  if (tokens && tokens->type.rank() == 2 && is_integer(tokens->type.element))
    vocabulary_ = rows_indexed_by(*model.inputs()[tokens - signature_.inputs.data()], kReach);
  if (vocabulary_) longest_text_ = find_longest_text();
}

// A table of positions sets a limit, whether it is indexed or sliced.
int64_t SampleReader::find_longest_text() const {
  constexpr int64_t kFewestPositions = 32;  // A smaller table is one of token types.
  int64_t longest = Sample::kMostTokens;
  for (const ir::Node* node : model_.sorted_nodes({})) {
    const auto* gather = node->op().as<ir::Gather>();
    const auto* slice = node->op().as<ir::Slice>();
    const bool reads_rows = (gather && node->input(1)->rank() > 0) || (slice && !slice->count.constant());
    const ir::Tensor* table = reads_rows ? node->input(0)->constant() : nullptr;
    const int64_t rows = table ? table->shape[gather ? gather->axis : slice->axis] : 0;
    // Some count their positions from 2.
    if (rows >= kFewestPositions) longest = std::min<int64_t>(longest, std::bit_floor<uint64_t>(rows));
  }
  return longest;
}

const ir::Port* SampleReader::port_named(std::string_view name) const {
  const auto found = std::ranges::find(signature_.inputs, name, &ir::Port::name);
  return found == signature_.inputs.end() ? nullptr : &*found;
}

std::optional<int64_t> SampleReader::fixed_length() const {
  return port_named(kTokens)->type.shape[1].constant();
}

Samples SampleReader::read(std::span<const NamedTensors> given) const {
  Samples samples;
  for (const auto [number, tensors] : std::views::enumerate(given)) {
    with_context(fmt::format("sample {}", number), [&] {
      for (const NamedTensors& rows : split_batch(converted(tensors))) {
        for (const NamedTensors& piece : split_text(rows)) samples.push_back(completed(piece));
      }
    });
  }
  // Unlike std::shuffle, this is the same in every standard library.
  std::mt19937 random;  // NOLINT(bugprone-random-generator-seed)
  for (size_t count = samples.size(); count > 1; --count)
    std::swap(samples[count - 1], samples[random() % count]);
  return samples;
}

Sample SampleReader::of_tokens(std::span<const int64_t> tokens) const {
  const Tensor row{ir::TensorView::dense(ElementType::kInt64, {1, std::ssize(tokens)}, tokens.data())};
  const int64_t batch = port_named(kTokens)->type.shape[0].constant().value_or(1);
  return completed(converted({{kTokens, {row.broadcast_to({batch, std::ssize(tokens)})}}}));
}

NamedTensors SampleReader::converted(const NamedTensors& given) const {
  NamedTensors all;
  for (const auto& [name, tensor] : given) {
    // It is what NumPy calls an array that is saved without a name.
    if (name == "arr_0" && given.size() == 1 && !port_named(name) &&
        (vocabulary_ || signature_.inputs.size() == 1))
      return converted({{vocabulary_ ? kTokens : signature_.inputs.front().name, tensor}});
    // A tokenizer gives the same tensors for every model.
    const ir::Port* port = port_named(name);
    if (!port && vocabulary_ && has_a_value_for_each_token(name)) port = port_named(kTokens);
    if (!port) {
      const auto names = signature_.inputs | std::views::transform(&ir::Port::name);
      fail(ErrorKind::kInvalidArgument, "the model has no input {}; its inputs are {}", quote(name),
           quote_list(std::ranges::to<std::vector>(names)));
    }
    all[name] = convert(name, tensor, port->type);
  }
  return all;
}

// The batch is the longest first axis that the model does not take just as it is. Other inputs go whole with
// each piece.
std::vector<NamedTensors> SampleReader::split_batch(const NamedTensors& given) const {
  constexpr int64_t kMostPieces = 256;
  const auto declared_rows = [&](const std::string& name) {
    const ir::Port* port = port_named(name);
    return (port ? port : port_named(kTokens))->type.shape[0].constant();
  };
  const auto loose_rows = [&](const NamedTensors::value_type& entry) {
    const auto& [name, tensor] = entry;
    return tensor.rank() > 0 && declared_rows(name) != tensor.shape[0] ? tensor.shape[0] : 0;
  };
  const auto longest = std::ranges::max_element(given, {}, loose_rows);
  const int64_t rows = given.empty() ? 0 : loose_rows(*longest);
  if (rows == 0) return {given};
  const int64_t step = declared_rows(longest->first).value_or(vocabulary_ ? 1 : ceil_div(rows, kMostPieces));
  if (step == 0) return {given};

  NamedTensors batched = given;
  std::erase_if(batched, [&](const auto& entry) { return loose_rows(entry) != rows; });
  std::vector<NamedTensors> pieces;
  for (int64_t row = 0; row < rows; row += step)
    pieces.emplace_back(narrowed(batched, 0, row, std::min(step, rows - row)))
        .insert(given.begin(), given.end());
  return pieces;
}

std::vector<NamedTensors> SampleReader::split_text(const NamedTensors& given) const {
  if (!vocabulary_ || fixed_length() || !given.contains(kTokens)) return {given};
  const ir::Extents shape = given.at(kTokens).shape;
  const auto is_like_tokens = [&](const auto& entry) {
    return has_a_value_for_each_token(entry.first) && entry.second.shape == shape;
  };
  if (shape[0] != 1 || !std::ranges::all_of(given, is_like_tokens)) return {given};

  int64_t begin = 0;
  int64_t end = shape[1];
  const auto is_padding = [&](int64_t at) {
    return given.contains(kMask) && given.at(kMask).get({0, at}).as_real() == 0;
  };
  while (begin < end && is_padding(begin)) ++begin;
  while (begin < end && is_padding(end - 1)) --end;
  NamedTensors text = given;
  text.erase(kPositions);  // Each piece starts at 0.
  std::vector<NamedTensors> pieces;
  for (; begin < end; begin += longest_text_)
    pieces.push_back(narrowed(text, 1, begin, std::min(longest_text_, end - begin)));
  return pieces;
}

Sample SampleReader::completed(const NamedTensors& given) const {
  const Tensor* tokens = vocabulary_ && given.contains(kTokens) ? &given.at(kTokens) : nullptr;
  Sample sample;
  for (const ir::Port& port : signature_.inputs) {
    if (const auto found = given.find(port.name); found != given.end()) {
      sample.inputs.push_back(found->second.cast(found->second.type));
    } else if (tokens && has_a_value_for_each_token(port.name)) {
      sample.inputs.push_back(implied(port, tokens->shape));
    } else if (tokens && is_past(port.name)) {
      sample.inputs.push_back(
          implied(port, empty_past(*model_.inputs()[sample.inputs.size()], tokens->shape[0])));
    } else {
      fail(ErrorKind::kInvalidArgument, "input {} is missing", quote(port.name));
    }
  }
  std::vector<int64_t> symbols(signature_.symbols.size());
  signature_.bind(std::vector<ir::TensorView>(sample.inputs.begin(), sample.inputs.end()), symbols);

  if (!tokens) return sample;
  ir::for_each_index(tokens->shape, [&](const ir::Extents& index) {
    const auto token = static_cast<int64_t>(tokens->get(index).as_integer());
    if (token < 0 || token >= *vocabulary_)
      fail(ErrorKind::kInvalidArgument, "the token {} is outside the vocabulary, which runs from 0 to {}",
           token, *vocabulary_ - 1);
    if (tokens->shape[0] == 1) sample.tokens.push_back(token);
  });
  return sample;
}

}  // namespace tilefuse::calibration
