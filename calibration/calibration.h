// Quantizes a model's weights. docs/quantization.md describes the method.
#pragma once

#include "calibration/executable.h"
#include "calibration/samples.h"
#include "passes/quantization/formats.h"
#include "passes/quantization/layers.h"
#include "tilefuse/quantization.h"

namespace tilefuse::calibration {

struct Options {
  // Each layer gets one of them. They go from the narrowest to the widest.
  std::vector<passes::WeightFormat> formats;
  bool calibrates = false;
  std::vector<NamedTensors> samples;
  bool quantizes_convolutions = false;  // It needs samples.
  passes::Exclusions excluded;

  // To choose among several formats, one of these two.
  int64_t most_plan_bytes = 0;
  double most_bits = 0;
  // Of the plan that a quantized model would become.
  std::function<int64_t(ir::Graph, const Quantization&)> plan_bytes;
};

// The model must be canonical.
Quantization quantize(ir::Graph& model, const Options& options, const Host& host);

}  // namespace tilefuse::calibration
