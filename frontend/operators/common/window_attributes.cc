#include "frontend/operators/common/window_attributes.h"

#include <algorithm>

#include "frontend/operators/common/subgraphs.h"

namespace tilefuse::frontend {

ir::Axes numbers(NodeView& node, std::string_view name, size_t count, int64_t least) {
  const ir::Axes given = node.optional_attribute<ir::Axes>(name).value_or(ir::Axes(count, least));
  const auto is_valid = [&](int64_t number) { return number >= least && number <= INT32_MAX; };
  if (given.size() != count || !std::ranges::all_of(given, is_valid)) {
    fail(ErrorKind::kInvalidModel, "its {} must be {} numbers from {} to {}, not {}", name, count, least,
         INT32_MAX, format_list(given));
  }
  return given;
}

Pads::Pads(NodeView& node, size_t axes)
    : mode_(choice<Mode>(node, "auto_pad", "NOTSET",
                         {{"", Mode::kNotSet},
                          {"NOTSET", Mode::kNotSet},
                          {"VALID", Mode::kValid},
                          {"SAME_UPPER", Mode::kSameUpper},
                          {"SAME_LOWER", Mode::kSameLower}})),
      amounts_(numbers(node, "pads", 2 * axes, 0)) {
  if (mode_ != Mode::kNotSet && std::ranges::max(amounts_) > 0)
    fail(ErrorKind::kInvalidModel, "it has both pads and auto_pad");
}

}  // namespace tilefuse::frontend
