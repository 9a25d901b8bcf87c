// What the samples show of one layer. X is its input in the float model, and Y the same after the layers
// before it have been quantized. Each has a row for each token.
#pragma once

#include <array>
#include <optional>

#include "calibration/sweep.h"

namespace tilefuse::calibration {

struct Statistics {
  int64_t rows = 0;
  Matrix gram;  // Y' Y
  // Y' D, where D is how far the layer's result, or the residual sum that it joins, has drifted from the
  // float model's. There is one for each half of the samples, so that what they agree on can be told from
  // noise.
  std::optional<std::array<Matrix, 2>> drift;
};

// `weights` are the layer's, side by side. The frontiers have reached its input. Without `exact` ones, there
// is no drift. Gives nothing if the rows are too few to learn from, or are not finite.
std::optional<Statistics> gather_statistics(const passes::Layer& layer, const Matrix& weights,
                                            std::span<const Frontier> quantized,
                                            std::span<const Frontier> exact, Multiplier& multiplier);

}  // namespace tilefuse::calibration
