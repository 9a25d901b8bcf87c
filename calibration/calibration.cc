#include "calibration/calibration.h"
#include <numeric>

#include <ranges>

#include "calibration/allocation.h"
#include "calibration/convolutions.h"
#include "calibration/divergence.h"
#include "calibration/own_samples.h"
#include "calibration/rounding.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::calibration {
namespace {

using passes::Layer;
using passes::QuantizedWeights;
using passes::WeightFormat;
using Formats = std::vector<WeightFormat>;  // One for each layer.

constexpr size_t kFewestSamples = 4;
// As Sample::length counts.
constexpr int64_t kLongestCalibration = 32768;
constexpr int64_t kHeldOutLength = 1024;
// A Gram matrix of this size takes a gigabyte.
constexpr int64_t kDeepestStatistics = 16384;
// The work of rounding a block grows with the square of its size.
constexpr int64_t kLongestCalibratedBlock = 1024;

// For trials, which need only about the right error.
WeightFormat with_short_search(WeightFormat format) {
  format.targets.resize(1);
  format.search = {std::midpoint(format.search.first, format.search.last), format.search.last, 1};
  return format;
}

class Quantizer {
 public:
  Quantizer(ir::Graph& model, const Options& options, const Host& host)
      : model_(model), options_(options), host_(host), layers_(find_layers(model)) {}

  Quantization run() && {
    result_.is_calibrated = options_.calibrates;
    Samples given = read_given_samples();
    // A size that cannot be had is refused before the long work.
    if (options_.formats.size() > 1) other_bytes_ = measure_other_bytes();
    if (layers_.empty() && !options_.quantizes_convolutions) return std::move(result_);
    given.empty() ? make_own_samples() : take_samples(std::move(given));

    if (options_.quantizes_convolutions) {
      quantize_convolutions(model_, options_.excluded, calibration_, host_, result_.layers);
      layers_ = find_layers(model_);
    }
    std::vector<QuantizedWeights> quantized =
        round_all(choose_formats(), calibration_, /*corrects_drift=*/true);
    DivergenceMeter meter(predicts_tokens(model_));
    for (const auto [layer, weights] : std::views::zip(layers_, quantized))
      passes::install(layer, weights, result_.layers);
    layers_.clear();

    if (!originals_.empty()) {
      const std::vector<ir::Tensor> outputs = judged_outputs(model_, {}, held_out_, host_);
      for (const auto [sample, original, output] : std::views::zip(held_out_, originals_, outputs))
        meter.add(sample, original, output);
      if (meter.result().rows > 0) result_.divergence = meter.result();
    }
    return std::move(result_);
  }

 private:
  std::vector<Layer> find_layers(ir::Graph& model) const {
    return passes::find_layers(model, options_.excluded, options_.formats.back().bits());
  }

  Samples read_given_samples() const {
    if (options_.samples.empty()) return {};
    Samples samples =
        with_context("the calibration inputs", [&] { return SampleReader(model_).read(options_.samples); });
    if (samples.size() < kFewestSamples) {
      fail(ErrorKind::kInvalidArgument,
           "calibration needs at least {} samples, but has {}; give more files, a longer text, or more rows "
           "along the first axis",
           kFewestSamples, samples.size());
    }
    return samples;
  }

  void take_samples(Samples samples, SampleSource source = SampleSource::kGiven) {
    constexpr size_t kSamplesForEachHeldOut = 8;
    const std::span<const Sample> all = samples;
    const std::span<const Sample> held_out =
        leading(all.first(ceil_div(std::ssize(all), kSamplesForEachHeldOut)), kHeldOutLength);
    const std::span<const Sample> calibration = leading(all.subspan(held_out.size()), kLongestCalibration);
    originals_ = with_context("the calibration inputs",
                              [&] { return judged_outputs(model_, layers_, held_out, host_); });
    held_out_.assign(held_out.begin(), held_out.end());
    calibration_.assign(calibration.begin(), calibration.end());
    result_.source = source;
  }

  // A Gram matrix needs several times as many rows as it has channels.
  void make_own_samples() {
    constexpr int64_t kRowsForEachChannel = 8;
    if (!options_.calibrates) return;
    int64_t depth = 0;
    for (const Layer& layer : layers_) depth = std::max(depth, layer.input ? layer.depth() : 0);
    const int64_t length =
        std::clamp<int64_t>(kRowsForEachChannel * depth, kHeldOutLength, kLongestCalibration / 2);
    auto [source, samples] = make_samples(model_, length + kHeldOutLength, /*seed=*/0, host_);
    try {
      if (samples.size() >= kFewestSamples) take_samples(std::move(samples), source);
    } catch (const Error& error) {
      // The model takes tokens, but not such as these.
      if (error.kind() != ErrorKind::kInvalidArgument) throw;
    }
  }

  bool is_calibrated(const Layer& layer, const WeightFormat& format) const {
    return options_.calibrates && format.can_be_calibrated() && layer.can_change_basis &&
           format.block_size <= kLongestCalibratedBlock;
  }

  QuantizedWeights round(const Layer& layer, const WeightFormat& format,
                         std::span<const Frontier> quantized = {}, std::span<const Frontier> exact = {}) {
    if (!is_calibrated(layer, format)) return passes::round_to_nearest(layer, format);
    if (!multiplier_) multiplier_.emplace(host_.cpu);
    const Matrix weights = joined_weights(layer);
    std::optional<Statistics> statistics;
    if (!quantized.empty() && layer.depth() <= kDeepestStatistics)
      statistics = gather_statistics(layer, weights, quantized,
                                     is_table(layer) ? std::span<const Frontier>() : exact, *multiplier_);
    return round_calibrated(layer, weights, format, statistics, *multiplier_);
  }

  // Correcting a tied head for drift would spoil its embeddings.
  static bool is_table(const Layer& layer) {
    return std::ranges::any_of(layer.weights, [](const passes::Weight& weight) {
      return !weight.readers.back()->op().as<ir::MatMul>();
    });
  }

  // To correct drift, the samples run twice over: through the float model, and through the layers quantized
  // so far.
  std::vector<QuantizedWeights> round_all(const Formats& formats, std::span<const Sample> samples,
                                          bool corrects_drift) {
    std::vector<QuantizedWeights> all(layers_.size());
    Sweep sweep(model_, host_, "calibrating");
    const std::vector<size_t> order = samples.empty() || !options_.calibrates
                                          ? std::vector<size_t>()
                                          : in_order_of_reach(sweep, model_, layers_);
    Substitutes substitutes;
    for (size_t index = 0; index < layers_.size(); ++index) {
      if (std::ranges::contains(order, index)) continue;
      host_.progress("quantizing weights",
                     static_cast<double>(index + 1) / static_cast<double>(layers_.size()));
      substitutes.add(layers_[index], all[index] = round(layers_[index], formats[index]));
    }
    Frontiers exact = sweep.start(samples);
    Frontiers quantized = corrects_drift ? exact : Frontiers();
    for (const size_t index : order) {
      const Layer& layer = layers_[index];
      const Sweep::Segment segment = sweep.next(layer.input);
      sweep.run(segment, exact);
      sweep.run(segment, quantized, substitutes);
      all[index] = corrects_drift ? round(layer, formats[index], quantized, exact)
                                  : round(layer, formats[index], exact);
      substitutes.add(layer, all[index]);
    }
    return all;
  }

  int64_t layer_bytes(const Formats& formats) const {
    int64_t bytes = 0;
    for (const auto [layer, format] : std::views::zip(layers_, formats)) bytes += bytes_in(layer, format);
    return bytes;
  }

  // By compiling a copy of the model whose weights have the right form, but not the right values.
  int64_t plan_bytes(const Formats& formats) {
    constexpr int64_t kBytesOfErrors = 16;  // That the real plan records besides, for each weight and once.
    ir::Graph copy = model_.clone();
    Quantization record{.divergence = Divergence{1, 1, 1, 1, {{1, 1, 1}}}};
    for (const auto [layer, format] : std::views::zip(find_layers(copy), formats)) {
      host_.progress("measuring the plan", 0);
      QuantizedWeights weights = passes::round_to_nearest(layer, with_short_search(format));
      // A plan would share equal scales.
      const Matrix scales(1, layer.depth());
      std::ranges::fill(scales[0], static_cast<float>(record.layers.size() + 2));
      for (passes::QuantizedWeight& weight : weights) {
        if (!is_calibrated(layer, format)) break;
        weight.is_rotated = true;
        weight.input_scales = {scales.tensor().at({0}), scales.tensor().owner};
      }
      passes::install(layer, weights, record.layers);
    }
    return options_.plan_bytes(std::move(copy), record) + kBytesOfErrors * (std::ssize(record.layers) + 1);
  }

  // What a plan holds besides the layers.
  int64_t measure_other_bytes() {
    const Formats narrowest(layers_.size(), options_.formats.front());
    if (options_.most_plan_bytes == 0) {
      if (layer_bytes(narrowest) <= budget()) return 0;
      fail(ErrorKind::kInvalidArgument, "its weights need at least {:.2f} bits each, which is more than {}",
           8 * static_cast<double>(layer_bytes(narrowest)) / weight_count(), options_.most_bits);
    }
    const int64_t smallest = plan_bytes(narrowest);
    if (smallest > options_.most_plan_bytes) {
      fail(ErrorKind::kInvalidArgument, "its smallest plan takes {} ({} bytes), which is more than {}",
           format_bytes(smallest), smallest, format_bytes(options_.most_plan_bytes));
    }
    return smallest - layer_bytes(narrowest);
  }

  double weight_count() const {
    int64_t count = 0;
    for (const Layer& layer : layers_) count += layer.depth() * layer.columns();
    return static_cast<double>(count);
  }

  int64_t budget() const {
    return options_.most_plan_bytes > 0 ? options_.most_plan_bytes - other_bytes_
                                        : static_cast<int64_t>(options_.most_bits * weight_count() / 8);
  }

  std::vector<double> sensitivities() {
    constexpr int64_t kTrialLength = 2048;
    constexpr int64_t kProbedTokens = 32000;  // For all layers together.
    const WeightFormat trial =
        with_short_search(*std::ranges::find(options_.formats, 4, &WeightFormat::bits));
    const std::span<const Sample> all = calibration_;
    const std::span<const Sample> fitted = leading(all.first(all.size() * 3 / 4), kTrialLength);
    const std::vector<QuantizedWeights> quantized =
        round_all(Formats(layers_.size(), trial), fitted, /*corrects_drift=*/false);

    // Several short texts tell more than one long one.
    const int64_t length = std::clamp<int64_t>(kProbedTokens / std::ssize(layers_), 128, kHeldOutLength);
    const SampleReader reader(model_);
    Samples probed;
    for (const Sample& sample : all.subspan(fitted.size())) {
      const bool can_cut = result_.source == SampleSource::kOwnText;
      probed.push_back(
          can_cut ? reader.of_tokens(std::span(sample.tokens).first(std::min(sample.length(), length / 4)))
                  : sample);
    }
    return measure_sensitivities(model_, layers_, quantized, leading(probed, length - 3), host_);
  }

  Formats choose_formats() {
    Formats chosen(layers_.size(), options_.formats.back());
    if (options_.formats.size() == 1) return chosen;
    const std::vector<double> measured =
        layer_bytes(chosen) <= budget() ? std::vector<double>(layers_.size(), 1) : sensitivities();
    // Padding differs a little between formats, so the choice is checked.
    for (int64_t bytes = budget();;) {
      chosen = allocate(layers_, measured, options_.formats, bytes);
      const int64_t excess = options_.most_plan_bytes > 0 ? plan_bytes(chosen) - options_.most_plan_bytes : 0;
      if (excess <= 0) return chosen;
      bytes = layer_bytes(chosen) - excess;
    }
  }

  ir::Graph& model_;
  const Options& options_;
  const Host& host_;
  std::vector<Layer> layers_;
  std::optional<Multiplier> multiplier_;
  int64_t other_bytes_ = 0;
  Samples calibration_;
  Samples held_out_;
  std::vector<ir::Tensor> originals_;  // The float model's output for each of those.
  Quantization result_;
};

}  // namespace

Quantization quantize(ir::Graph& model, const Options& options, const Host& host) {
  return Quantizer(model, options, host).run();
}

}  // namespace tilefuse::calibration
