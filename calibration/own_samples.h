// Samples for a model of text, when the user has none.
#pragma once

#include "calibration/executable.h"
#include "calibration/samples.h"
#include "tilefuse/quantization.h"

namespace tilefuse::calibration {

struct SourcedSamples {
  SampleSource source = SampleSource::kNone;
  Samples samples;
};

// About `length` tokens, the same for the same `seed`. A decoder that can be paged writes them itself.
// Another model of text gets random tokens, which at least show which of its channels are large.
SourcedSamples make_samples(const ir::Graph& model, int64_t length, uint64_t seed, const Host& host);

}  // namespace tilefuse::calibration
