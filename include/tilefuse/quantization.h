// What quantizing a model did to it. A plan keeps this.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace tilefuse {

/// A weight that was quantized while compiling.
struct QuantizedLayer {
  std::vector<std::string> nodes;  ///< That read it.
  std::vector<int64_t> shape;
  int64_t bytes_before = 0;
  int64_t bytes_after = 0;
  double relative_error = 0;  ///< The norm of the change, over that of the weight.
  std::string format = {};
  /// The same ratio for its product with the calibration inputs, if there were any.
  std::optional<double> output_error = std::nullopt;
};

/// How far the first float output of a model has moved. A row is a vector along that output's last axis.
struct Divergence {
  /// For a decoder, whose rows are the logits of the next token.
  struct Predictions {
    double kl = 0;  ///< The mean KL divergence of the new distribution from the original, in nats.
    double perplexity = 0;
    double original_perplexity = 0;
  };

  int64_t rows = 0;
  double relative_error = 0;  ///< The norm of the change, over that of the output.
  double cosine = 1;          ///< The mean over the rows.
  double agreement = 1;       ///< The share of rows whose largest element is still the same one.
  std::optional<Predictions> predictions = std::nullopt;
};

/// Where the inputs for a calibration or a comparison came from.
enum class SampleSource {
  kNone,
  kGiven,
  kOwnText,       ///< A decoder sampled it.
  kRandomTokens,  ///< For other models of text.
};

struct Quantization {
  bool is_calibrated = false;  ///< If not, each weight was rounded to the nearest code.
  SampleSource source = SampleSource::kNone;
  std::vector<QuantizedLayer> layers;
  /// On samples that were held out of the calibration.
  std::optional<Divergence> divergence = std::nullopt;
};

}  // namespace tilefuse
