// What the importers of the quantized operators share.
#pragma once

#include "frontend/node_view.h"
#include "ir/quantization.h"

namespace tilefuse::frontend {

// In the place of a block's extent: the codes and their parameters broadcast along this axis.
inline constexpr int64_t kBroadcast = INT64_MIN;

// (codes - zero_point) * scale, where the zero point may be null. `block` has an entry for each axis of the
// codes.
ir::Value* dequantize(NodeView& node, ir::QuantizedTensor<ir::Value*> parts, ir::Axes block, ElementType to);

// An ONNX operator's scale and zero point, as `dequantize` takes them: for the whole of x, for each
// position along `axis`, or for blocks along it. Gives the block.
ir::Axes align_to_axis(NodeView& node, ir::QuantizedTensor<ir::Value*>& parts, int64_t axis,
                       int64_t block_size);

// x + zero_point in the type of the codes, rounded and saturated. The zero point may be null.
ir::Value* round_to_codes(NodeView& node, ir::Value* x, ir::Value* zero_point, ElementType codes);
// x, clamped to the finite range of `type`.
ir::Value* saturate(NodeView& node, ir::Value* x, ElementType type);

// Bytes as codes, of which only the first `count` along the last axis are kept.
ir::Value* unpack(NodeView& node, ir::Value* bytes, ElementType codes, const ir::Size& count);
// Pads an axis with zeros to whole blocks, and makes it two: [blocks, extent].
ir::Value* split_into_blocks(NodeView& node, ir::Value* x, int64_t axis, int64_t extent);
// Undoes split_into_blocks, for an axis of `size`.
ir::Value* join_blocks(NodeView& node, ir::Value* x, int64_t axis, const ir::Size& size);

// The attribute, which must be a sensible extent. It is required unless there is a `fallback`.
int64_t extent_attribute(NodeView& node, std::string_view name, std::optional<int64_t> fallback = {});
// The type that an attribute names, unless that is missing or 0.
std::optional<ElementType> type_attribute(NodeView& node, std::string_view name);
// Throws unless `value` has one of these types.
void require_type(const ir::Value* value, std::string_view role, std::initializer_list<ElementType> types);
void require_shape(NodeView& node, const ir::Value* value, std::string_view role, const ir::Shape& shape);

}  // namespace tilefuse::frontend
