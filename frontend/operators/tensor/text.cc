// Strings are numbers inside a graph, so an operator that only moves or compares elements takes them as it
// is.
#include <algorithm>
#include <array>

#include "frontend/operators/registry.h"

namespace tilefuse::frontend {

OperatorImporter on_text(std::string_view type, const OperatorImporter& importer) {
  constexpr std::array kMoving{"Compress",       "Concat",   "Expand",    "Flatten",   "Gather",
                               "GatherElements", "GatherND", "Reshape",   "Slice",     "Split",
                               "Squeeze",        "Tile",     "Transpose", "Unsqueeze", "Where"};
  constexpr std::array kMeasuring{"Equal", "Shape", "Size"};
  constexpr int64_t kString = 8;  // As ONNX numbers the types.

  if (type == "Cast") {
    return [importer](NodeView& node) -> Results {
      if (NodeView(node).integer("to", 0) != kString) return importer(node);
      node.attribute<int64_t>("to");
      return node.value(0);
    };
  }
  const bool moves = std::ranges::contains(kMoving, type);
  if (!moves && !std::ranges::contains(kMeasuring, type)) return importer;
  return [importer, moves](NodeView& node) {
    node.read_text_as_ids();
    Results results = importer(node);
    for (OnnxValue& value : results.values) {
      if (moves) value = Text{std::get<ir::Value*>(value)};
    }
    return results;
  };
}

}  // namespace tilefuse::frontend
