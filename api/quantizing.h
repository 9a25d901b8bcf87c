#pragma once

#include "calibration/calibration.h"
#include "tilefuse/compile.h"

namespace tilefuse::api {

// Checks the options against each other. Gives nothing if they name no format. It refers to them.
std::optional<calibration::Options> calibration_options_of(const CompileOptions& options);

// Nothing where the model decides.
std::optional<ElementType> activation_type(Activations activations);

std::vector<calibration::NamedTensors> tensors_of(std::span<const Sample> samples);

}  // namespace tilefuse::api
