// Turns what a user gives, or a row of tokens, into all the inputs of a model.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ir/graph/graph.h"

namespace tilefuse::calibration {

using NamedTensors = std::map<std::string, ir::Tensor>;

struct Sample {
  std::vector<ir::Tensor> inputs;  // Dense.
  std::vector<int64_t> tokens;     // If it is one sequence of text.

  // Its tokens, or about as many as would be the same work.
  int64_t length() const;

  static constexpr int64_t kMostTokens = 256;
};

using Samples = std::vector<Sample>;

// The first of them that have this length between them, but at least one.
std::span<const Sample> leading(std::span<const Sample> samples, int64_t length);

// A model of text is known by Hugging Face's names: it has `input_ids`, and its `attention_mask`,
// `position_ids`, `token_type_ids` and pasts follow from those.
class SampleReader {
 public:
  explicit SampleReader(const ir::Graph& model);

  // The rows of the table that the tokens index, if it is a model of text.
  std::optional<int64_t> vocabulary() const { return vocabulary_; }
  // The length of its `input_ids`, if that is fixed.
  std::optional<int64_t> fixed_length() const;

  // Batches are split up. Text loses its padding, and is cut into pieces of at most Sample::kMostTokens. The
  // samples come in an order that is shuffled, but always the same. Throws kInvalidArgument, naming the
  // sample and the input, for what the model cannot take.
  Samples read(std::span<const NamedTensors> given) const;
  Sample of_tokens(std::span<const int64_t> tokens) const;

 private:
  const ir::Port* port_named(std::string_view name) const;
  int64_t find_longest_text() const;
  NamedTensors converted(const NamedTensors& given) const;
  std::vector<NamedTensors> split_batch(const NamedTensors& given) const;
  std::vector<NamedTensors> split_text(const NamedTensors& given) const;
  Sample completed(const NamedTensors& given) const;

  const ir::Graph& model_;
  const ir::Signature& signature_;
  std::optional<int64_t> vocabulary_;
  int64_t longest_text_ = Sample::kMostTokens;
};

}  // namespace tilefuse::calibration
