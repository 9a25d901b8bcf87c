#pragma once

#include <set>
#include <span>
#include <string>

#include "ort/host.h"
#include "tilefuse/compile.h"

namespace tilefuse::ort {

// The inputs whose declared sizes the host enforces. Those of other values are hints, and may be stale.
using FirmInputs = std::set<std::string>;

// Some nodes of the host's graph, as an ONNX model of their own.
struct Submodel {
  // Without `firm`, every declared size is taken.
  static Submodel of(Ort::ConstGraph graph, std::span<const Ort::ConstNode> nodes, const FirmInputs* firm);

  std::span<const std::byte> bytes() const { return std::as_bytes(std::span(serialized)); }

  std::string serialized;
  // The weights are external, so no size is too large. They borrow the host's memory.
  ModelOptions options;
};

// A partition as a model for the host itself. Its inputs, weights included, and its outputs are those of the
// fused node, and may have any shapes.
std::string model_for_host(Ort::ConstGraph partition, Ort::ConstNode node);

}  // namespace tilefuse::ort
