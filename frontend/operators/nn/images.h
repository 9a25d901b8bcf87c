// What the operators on tensors of [batch, channels, spatial axes...] have in common.
#pragma once

#include "frontend/operators/common/subgraphs.h"
#include "frontend/operators/registry.h"
#include "support/error.h"

namespace tilefuse::frontend {

inline constexpr int64_t kChannelAxis = 1;
inline constexpr int64_t kFirstSpatialAxis = 2;

// The first input, which must have at least `least_rank` axes.
inline ir::Value* image_input(NodeView& node, size_t least_rank = kFirstSpatialAxis + 1) {
  ir::Value* image = node.input(0);
  if (image->rank() < least_rank)
    fail(ErrorKind::kInvalidModel, "it needs at least {} axes, not {}", least_rank, image->type());
  return image;
}

inline ir::Shape spatial_shape(const ir::Value* image) {
  return {image->shape().begin() + kFirstSpatialAxis, image->shape().end()};
}

// The image's batch and channels, with other spatial axes.
inline ir::Shape with_spatial(const ir::Value* image, const ir::Shape& spatial) {
  return joined({image->shape()[0], image->shape()[kChannelAxis]}, spatial);
}

}  // namespace tilefuse::frontend
