// Runs a model a few nodes at a time, for all samples at once. So only one segment's weights are packed at
// any time, and a layer can be quantized before the rest of the model has run.
#pragma once

#include <unordered_map>

#include "calibration/executable.h"
#include "calibration/samples.h"
#include "passes/quantization/quantize_weights.h"

namespace tilefuse::calibration {

// One sample's run, stopped between two segments. Copies share their tensors.
struct Frontier {
  std::vector<int64_t> symbols;                             // Those that are bound by now.
  std::unordered_map<const ir::Value*, ir::Tensor> values;  // Those that later nodes read.
};

using Frontiers = std::vector<Frontier>;

// The quantized weights that some nodes read in place of their own. It refers to what it is given.
class Substitutes {
 public:
  struct Entry {
    const passes::Weight* weight;
    const passes::QuantizedWeight* quantized;
  };

  void add(const passes::Layer& layer, const passes::QuantizedWeights& quantized);
  const Entry* find(const ir::Node* reader) const {
    const auto found = entries_.find(reader);
    return found == entries_.end() ? nullptr : &found->second;
  }

 private:
  std::unordered_map<const ir::Node*, Entry> entries_;
};

// The first output of floats, by which a model is judged. Null if it has none.
const ir::Value* judged_output(const ir::Graph& model);

class Sweep {
 public:
  // Consecutive nodes, in the order in which they run.
  struct Segment {
    size_t begin;
    size_t end;
  };

  // The model must not change meanwhile.
  Sweep(const ir::Graph& model, const Host& host, std::string_view task);

  Frontiers start(std::span<const Sample> samples) const;

  // The number of nodes that must have run before the value is in a frontier.
  size_t position_of(const ir::Value* value) const { return positions_[value->number()]; }
  // From where the last segment ended, up to the value, or else to the end of the model.
  Segment next(const ir::Value* value = nullptr);
  bool contains(Segment segment, const ir::Node* node) const;

  // Takes the frontiers from the segment's start to its end, and calls `then` on each that has got there. At
  // the end of the model they hold its judged output.
  void run(Segment segment, std::span<Frontier* const> frontiers, const Substitutes& substitutes = {},
           const std::function<void(size_t index)>& then = {}) const;
  void run(Segment segment, Frontiers& frontiers, const Substitutes& substitutes = {}) const;

 private:
  class SegmentGraph;

  const ir::Graph& model_;
  const Host& host_;
  std::string_view task_;
  std::vector<ir::Node*> nodes_;
  // By a value's number.
  std::vector<size_t> positions_;
  std::vector<size_t> last_reads_;  // One more than the position of its last reader.
  std::vector<bool> varies_;  // If not, it follows from weights and sizes, and is computed where it is read.
  size_t reached_ = 0;
};

// The judged output for each sample. The model runs in segments that end at the layers' inputs.
std::vector<ir::Tensor> judged_outputs(const ir::Graph& model, std::span<const passes::Layer> layers,
                                       std::span<const Sample> samples, const Host& host);

// The positions of the model's own layers that have an input, in the order in which the sweep reaches them.
std::vector<size_t> in_order_of_reach(const Sweep& sweep, const ir::Graph& model,
                                      std::span<const passes::Layer> layers);

}  // namespace tilefuse::calibration
