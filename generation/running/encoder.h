#pragma once

#include <map>
#include <optional>
#include <string>

#include "generation/batch.h"
#include "runtime/local_ranks.h"

namespace tilefuse::generation {

using NamedTensors = std::map<std::string, ir::Tensor, std::less<>>;

struct Source {
  ir::Tensor hidden_states;  // [1, positions, width]

  int64_t length() const { return hidden_states.shape[1]; }
  // For an input of either name: the hidden states, or a mask that hides none of them.
  std::optional<ir::Tensor> input_for(const ir::Port& port) const;
};

// A dense tensor of one number.
ir::Tensor filled(ElementType type, const ir::Extents& shape, int64_t number);

// One of a plan's further entry points. Every process runs all of it.
class Entry {
 public:
  Entry(const runtime::Plan& entry, const runtime::Device& device, int threads)
      : plan_(std::make_shared<const runtime::Shards>(1, entry)), ranks_(plan_, device, {threads}) {}

  const ir::Signature& signature() const { return plan_->front().signature; }
  std::vector<ir::Tensor> run(std::span<const ir::Tensor> inputs);

 private:
  std::shared_ptr<const runtime::Shards> plan_;
  runtime::LocalRanks ranks_;
};

// Makes a Source of a request's encoder inputs.
class Encoder {
 public:
  // Nothing for a plan that is only a decoder.
  static std::optional<Encoder> of(const runtime::Plan& plan, const runtime::Device& device, int threads);

  // Throws kInvalidArgument, with the input's name, for what the model cannot take.
  Source encode(const NamedTensors& given);

 private:
  explicit Encoder(ir::Port hidden_states) : hidden_states_(std::move(hidden_states)) {}

  ir::Port hidden_states_;  // As the decoder takes them.
  std::optional<Entry> entry_;
};

}  // namespace tilefuse::generation
