// Static int8 for convolutional networks: weights have a scale for each output channel, and each image that a
// convolution reads has codes whose range the samples decide.
#pragma once

#include "calibration/sweep.h"

namespace tilefuse::calibration {

void quantize_convolutions(ir::Graph& model, passes::Exclusions excluded, std::span<const Sample> samples,
                           const Host& host, std::vector<QuantizedLayer>& report);

}  // namespace tilefuse::calibration
