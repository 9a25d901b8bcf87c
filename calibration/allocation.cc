#include "calibration/allocation.h"

#include <cmath>
#include <ranges>

#include "calibration/divergence.h"

namespace tilefuse::calibration {
namespace {

using passes::Layer;
using passes::WeightFormat;

// Each layer's probe is a run of its own, which branches off from the float model's where the layer is first
// read. All go through the model together, so each segment is compiled once for all that it leaves in floats.
class Prober {
 public:
  Prober(const ir::Graph& model, std::span<const Layer> layers,
         std::span<const passes::QuantizedWeights> quantized, std::span<const Sample> samples,
         const Host& host)
      : model_(model),
        layers_(layers),
        quantized_(quantized),
        samples_(samples),
        sweep_(model, host, "measuring sensitivities"),
        exact_(sweep_.start(samples)),
        probes_(layers.size()),
        meters_(layers.size(), DivergenceMeter(predicts_tokens(model))) {}

  std::vector<DivergenceMeter> run() && {
    for (const size_t index : in_order_of_reach(sweep_, model_, layers_))
      advance(sweep_.next(layers_[index].input), false);
    advance(sweep_.next(), true);
    return std::move(meters_);
  }

 private:
  bool is_read_in(Sweep::Segment segment, const Layer& layer) const {
    const auto is_there = [&](const ir::Node* reader) { return sweep_.contains(segment, reader); };
    return layer.graph == &model_ && std::ranges::any_of(layer.weights, [&](const passes::Weight& weight) {
             return std::ranges::any_of(weight.readers, is_there);
           });
  }

  void advance(Sweep::Segment segment, bool is_last) {
    std::vector<size_t> in_floats;
    std::vector<size_t> read;
    for (size_t index = 0; index < layers_.size(); ++index) {
      const bool is_read = is_read_in(segment, layers_[index]);
      if (is_read && probes_[index].empty()) probes_[index] = exact_;
      if (!probes_[index].empty()) (is_read ? read : in_floats).push_back(index);
    }
    sweep_.run(segment, exact_);
    advance(segment, in_floats, {}, is_last);
    for (const size_t index : read) {
      Substitutes own;
      own.add(layers_[index], quantized_[index]);
      advance(segment, {&index, 1}, own, is_last);
    }
  }

  void advance(Sweep::Segment segment, std::span<const size_t> indices, const Substitutes& substitutes,
               bool is_last) {
    std::vector<Frontier*> frontiers;
    for (const size_t index : indices) {
      for (Frontier& frontier : probes_[index]) frontiers.push_back(&frontier);
    }
    // Logits are large, so each is dropped as soon as it has been compared.
    sweep_.run(segment, frontiers, substitutes, [&, judged = judged_output(model_)](size_t position) {
      if (!is_last) return;
      const size_t sample = position % samples_.size();
      meters_[indices[position / samples_.size()]].add(samples_[sample], exact_[sample].values.at(judged),
                                                       frontiers[position]->values.at(judged));
      *frontiers[position] = {};
    });
  }

  const ir::Graph& model_;
  std::span<const Layer> layers_;
  std::span<const passes::QuantizedWeights> quantized_;
  std::span<const Sample> samples_;
  Sweep sweep_;
  Frontiers exact_;
  std::vector<Frontiers> probes_;
  std::vector<DivergenceMeter> meters_;
};

double own_squared_error(const passes::QuantizedWeights& weights) {
  double sum = 0;
  for (const passes::QuantizedWeight& weight : weights)
    sum += std::pow(weight.output_error.value_or(weight.relative_error), 2);
  return sum / static_cast<double>(weights.size());
}

}  // namespace

std::vector<double> measure_sensitivities(const ir::Graph& model, std::span<const Layer> layers,
                                          std::span<const passes::QuantizedWeights> quantized,
                                          std::span<const Sample> samples, const Host& host) {
  auto own = std::ranges::to<std::vector>(quantized | std::views::transform(own_squared_error));
  if (samples.empty() || !judged_output(model)) return own;
  std::vector<double> measured;
  for (const DivergenceMeter& meter : Prober(model, layers, quantized, samples, host).run()) {
    const Divergence divergence = meter.result();
    measured.push_back(divergence.rows == 0     ? NAN
                       : divergence.predictions ? divergence.predictions->kl
                                                : std::pow(divergence.relative_error, 2));
  }
  // The two are made comparable by the layers that have both.
  double measured_sum = 0;
  double own_sum = 0;
  for (const auto [divergence, error] : std::views::zip(measured, own)) {
    if (!std::isfinite(divergence)) continue;
    measured_sum += divergence;
    own_sum += error;
  }
  for (const auto [divergence, error] : std::views::zip(measured, own)) {
    if (!std::isfinite(divergence)) divergence = own_sum > 0 ? error * measured_sum / own_sum : error;
  }
  return measured;
}

int64_t bytes_in(const Layer& layer, const WeightFormat& format) {
  const int64_t bits =
      layer.depth() * format.bits() + ceil_div(layer.depth(), format.block_size) * bits_of(format.scale);
  return ceil_div(bits * layer.columns(), 8);
}

// A knapsack with a choice for each layer, by dynamic programming over coarse units of bytes.
std::vector<WeightFormat> allocate(std::span<const Layer> layers, std::span<const double> sensitivities,
                                   std::span<const WeightFormat> formats, int64_t bytes) {
  constexpr int64_t kUnits = 1 << 15;
  const auto extra_bytes = [&](const Layer& layer, const WeightFormat& format) {
    return bytes_in(layer, format) - bytes_in(layer, formats.front());
  };
  int64_t most = 0;
  for (const Layer& layer : layers) {
    bytes -= bytes_in(layer, formats.front());
    most += extra_bytes(layer, formats.back());
  }
  if (bytes >= most) return {layers.size(), formats.back()};
  const int64_t unit = std::max<int64_t>(ceil_div(bytes, kUnits), 1);
  const auto units_of = [&](const Layer& layer, size_t choice) {
    return ceil_div(extra_bytes(layer, formats[choice]), unit);
  };

  // By the units that the layers so far may take.
  std::vector<double> least(std::max<int64_t>(bytes, 0) / unit + 1);
  std::vector<std::vector<uint8_t>> choices;
  for (const auto [layer, sensitivity] : std::views::zip(layers, sensitivities)) {
    const std::vector<double> before = std::exchange(least, std::vector<double>(least.size(), INFINITY));
    std::vector<uint8_t>& own = choices.emplace_back(least.size());
    for (size_t choice = 0; choice < formats.size(); ++choice) {
      const double divergence = std::ldexp(sensitivity, -2 * formats[choice].bits());
      for (int64_t cost = units_of(layer, choice), units = cost; units < std::ssize(least); ++units) {
        if (before[units - cost] + divergence >= least[units]) continue;
        least[units] = before[units - cost] + divergence;
        own[units] = static_cast<uint8_t>(choice);
      }
    }
  }
  std::vector<WeightFormat> chosen(layers.size(), formats.front());
  int64_t units = std::ssize(least) - 1;
  for (size_t index = layers.size(); index-- > 0;) {
    const size_t choice = choices[index][units];
    chosen[index] = formats[choice];
    units -= units_of(layers[index], choice);
  }
  return chosen;
}

}  // namespace tilefuse::calibration
