// Quantizes a layer so that its result changes least.
#pragma once

#include "calibration/statistics.h"

namespace tilefuse::calibration {

// The layer's weights side by side. It must be able to change its basis.
Matrix joined_weights(const passes::Layer& layer);

// Scales and rotates the layer's input channels, and rounds with error feedback. Without statistics, each
// channel is taken to add as much to the result as any other. It rounds to the nearest code instead where
// that loses less, as for weights that the format holds exactly.
passes::QuantizedWeights round_calibrated(const passes::Layer& layer, const Matrix& weights,
                                          const passes::WeightFormat& format,
                                          const std::optional<Statistics>& statistics,
                                          Multiplier& multiplier);

}  // namespace tilefuse::calibration
