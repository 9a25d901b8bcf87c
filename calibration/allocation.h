// Shares out bytes among layers, by how much each one's rounding costs the model's output.
#pragma once

#include "calibration/sweep.h"

namespace tilefuse::calibration {

// For each layer, the divergence of the model when it alone is quantized as given. Where that cannot be
// measured, the layer's own squared error stands in.
std::vector<double> measure_sensitivities(const ir::Graph& model, std::span<const passes::Layer> layers,
                                          std::span<const passes::QuantizedWeights> quantized,
                                          std::span<const Sample> samples, const Host& host);

// Those of its codes and scales.
int64_t bytes_in(const passes::Layer& layer, const passes::WeightFormat& format);

// The format for each layer that makes the sum of their divergences least. The formats go from the narrowest
// to the widest, and each bit cuts a divergence to a quarter. If not even the first fits, all get that.
std::vector<passes::WeightFormat> allocate(std::span<const passes::Layer> layers,
                                           std::span<const double> sensitivities,
                                           std::span<const passes::WeightFormat> formats, int64_t bytes);

}  // namespace tilefuse::calibration
