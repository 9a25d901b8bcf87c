#pragma once

#include <algorithm>
#include <map>
#include <optional>

#include "generation/scheduling/scheduler.h"
#include "runtime/device.h"
#include "tilefuse/generator.h"

namespace tilefuse::generation {

// What a plan and a generator's options come to.
struct Limits {
  DecoderInfo decoder;
  // The number of tokens that can be picked. The logits may be padded, or lack some of the embedding's rows.
  int64_t candidates = 0;
  bool takes_encoder_inputs = false;
  StateLayout layout = {};
  std::map<StateInfo::Kind, int64_t> unit_bytes = {};
  SchedulerOptions scheduling = {};

  // A plan that declares no decoder is run unpaged. Throws kInvalidArgument if it is no decoder, or an option
  // is out of range.
  static Limits of(const runtime::Shards& shards, const std::optional<DecoderInfo>& declared,
                   const runtime::Device& device, const runtime::QueueOptions& queue,
                   const GeneratorOptions& options);

  bool is_paged() const { return decoder.unpaged_reason.empty(); }
  int64_t longest_sequence() const { return std::min(decoder.context, layout.positions()); }
};

}  // namespace tilefuse::generation
