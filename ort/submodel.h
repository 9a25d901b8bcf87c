#pragma once

#include <span>
#include <string>

#include "ort/host.h"
#include "tilefuse/compile.h"

namespace tilefuse::ort {

// Some nodes of the host's graph, as an ONNX model of their own.
struct Submodel {
  // Throws kUnsupported for what no model of tilefuse's can hold.
  Submodel(Ort::ConstGraph graph, std::span<const Ort::ConstNode> nodes);

  std::span<const std::byte> bytes() const { return std::as_bytes(std::span(serialized)); }

  std::string serialized;
  // The weights are external, so no size is too large. They borrow the host's memory.
  ModelOptions options;
};

}  // namespace tilefuse::ort
