// What the operators on sequences, control flow and a model's edge have in common.
#pragma once

#include "frontend/node_view.h"

namespace tilefuse::frontend {

// All the items in one part.
Packed pack(NodeView& node, const Sequence& sequence);
// The items, if none is packed.
std::optional<ir::Values> items_of(const Sequence& sequence);
ir::Size length_of(const Sequence& sequence);
// The position is an integer scalar, and may count from the end.
ir::Value* item_at(NodeView& node, const Sequence& sequence, ir::Value* position);
Sequence appended(NodeView& node, Sequence sequence, ir::Value* item);

ir::Value* truth(NodeView& node, bool value = true);
// The value as an optional that is present, unless it is an optional already.
Optional as_optional(NodeView& node, const OnnxValue& value);
// Its tensor or sequence. A run fails if it is empty.
OnnxValue content_of(NodeView& node, const Optional& optional);

}  // namespace tilefuse::frontend
