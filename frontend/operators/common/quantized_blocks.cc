#include "frontend/operators/common/quantized_blocks.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "frontend/onnx/tensor_proto.h"
#include "ir/ops/indexing.h"
#include "ir/ops/quantized.h"
#include "ir/ops/views.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::frontend {
namespace {

using ir::Function;
using ir::Value;

Value* with_rank(NodeView& node, Value* value, size_t rank) {
  ir::Shape shape = value->shape();
  shape.insert(shape.begin(), rank - shape.size(), 1);
  return node.reshape(value, shape);
}

// Along the axes that are not 1 in `shape`.
Value* spread(NodeView& node, Value* value, const ir::Shape& shape) {
  const auto suits = [](const ir::Size& wanted, const ir::Size& size) {
    return wanted == 1 || wanted == size;
  };
  return std::ranges::equal(shape, value->shape(), suits) ? value : node.add(ir::Broadcast{shape}, {value});
}

Value* first_along(NodeView& node, Value* x, int64_t axis, const ir::Size& count) {
  return x->shape()[axis] == count ? x : node.add(ir::Slice{axis, 0, count}, {x});
}

}  // namespace

Value* dequantize(NodeView& node, ir::QuantizedTensor<Value*> parts, ir::Axes block, ElementType to) {
  std::vector<std::pair<std::string_view, Value**>> parameters{{"its scale", &parts.scale}};
  if (parts.zero_point && parts.zero_point->rank() > 0)
    parameters.emplace_back("its zero point", &parts.zero_point);
  const size_t rank = parts.codes->rank();
  for (const auto& [role, parameter] : parameters) {
    if ((*parameter)->rank() > rank) {
      fail(ErrorKind::kInvalidModel, "{} is {}, which has more axes than {}", role, (*parameter)->type(),
           parts.codes->type());
    }
    *parameter = with_rank(node, *parameter, rank);
  }

  ir::Shape unblocked(rank, 1);
  for (size_t axis = 0; axis < rank; ++axis) {
    if (block[axis] != kBroadcast) continue;
    const auto varying =
        std::ranges::find_if(parameters, [&](const auto& one) { return (*one.second)->shape()[axis] != 1; });
    block[axis] = varying == parameters.end() ? ir::Encoding::kWhole : 1;
    const ir::Size& size = parts.codes->shape()[axis];
    if (varying != parameters.end()) unblocked[axis] = size == 1 ? (*varying->second)->shape()[axis] : size;
  }
  parts.codes = spread(node, parts.codes, unblocked);
  for (const auto& [role, parameter] : parameters) {
    *parameter = with_context(std::string(role), [&] { return spread(node, *parameter, unblocked); });
  }

  ir::Encoding encoding{true, std::move(block), to, parts.zero_point != nullptr};
  // First as the model gives it, so that an error speaks of the model's own block.
  node.check(ir::Dequantize{encoding}, encoding.inputs(parts));
  for (size_t axis = 0; axis < rank; ++axis) {
    const std::optional<int64_t> size = parts.codes->shape()[axis].constant();
    if (size > 0 && size <= encoding.block[axis]) encoding.block[axis] = ir::Encoding::kWhole;
  }
  return node.add(ir::Dequantize{encoding}, encoding.inputs(parts));
}

ir::Axes align_to_axis(NodeView& node, ir::QuantizedTensor<Value*>& parts, int64_t axis, int64_t block_size) {
  const ir::Shape& x = parts.codes->shape();
  ir::Axes block(x.size(), block_size > 0 ? 1 : ir::Encoding::kWhole);
  ir::Shape aligned;
  if (parts.scale->type().count() == 1 && block_size == 0) {
    if (parts.zero_point)
      node.require_equal(parts.zero_point->type().count(), 1,
                         "the zero point has more elements than the scale");
  } else {
    axis = resolve_axis(axis, x.size());
    block[axis] = std::max<int64_t>(block_size, 1);
    aligned = ir::blocks_of(x, block);
    const ir::Shape stored = block_size > 0 ? aligned : ir::Shape{x[axis]};
    require_shape(node, parts.scale, "scale", stored);
    if (parts.zero_point) require_shape(node, parts.zero_point, "zero point", stored);
  }
  parts.scale = node.reshape(parts.scale, aligned);
  if (parts.zero_point) parts.zero_point = node.reshape(parts.zero_point, aligned);
  return block;
}

Value* saturate(NodeView& node, Value* x, ElementType type) {
  x = node.apply(Function::kMax, {x, node.scalar(ir::lowest_of(type).as_real(), x)});
  return node.apply(Function::kMin, {x, node.scalar(ir::largest_of(type).as_real(), x)});
}

Value* round_to_codes(NodeView& node, Value* x, Value* zero_point, ElementType codes) {
  if (is_integer(codes)) x = node.apply(Function::kRound, {x});
  if (zero_point) x = node.apply(Function::kAdd, {x, node.cast(zero_point, x->element())});
  return node.cast(saturate(node, x, codes), codes);
}

Value* unpack(NodeView& node, Value* bytes, ElementType codes, const ir::Size& count) {
  if (codes != ElementType::kUint8) bytes = node.add(ir::Reinterpret{codes}, {bytes});
  return first_along(node, bytes, std::ssize(bytes->shape()) - 1, count);
}

Value* split_into_blocks(NodeView& node, Value* x, int64_t axis, int64_t extent) {
  ir::Shape shape = x->shape();
  const ir::Size blocks = floor_div(shape[axis] + (extent - 1), extent);
  shape[axis] = blocks * extent - shape[axis];
  if (shape[axis] != 0) {
    x = node.add(ir::Concat{axis}, {x, node.add(ir::Broadcast{shape}, {node.scalar(0, x)})});
  }
  shape[axis] = extent;
  shape.insert(shape.begin() + axis, blocks);
  return node.reshape(x, shape);
}

Value* join_blocks(NodeView& node, Value* x, int64_t axis, const ir::Size& size) {
  ir::Shape shape = x->shape();
  shape[axis] = shape[axis] * shape[axis + 1];
  shape.erase(shape.begin() + axis + 1);
  return first_along(node, node.reshape(x, shape), axis, size);
}

int64_t extent_attribute(NodeView& node, std::string_view name, std::optional<int64_t> fallback) {
  const int64_t extent = fallback ? node.integer(name, *fallback) : node.attribute<int64_t>(name);
  if (extent != fallback && (extent < 1 || extent > INT32_MAX)) {
    fail(ErrorKind::kInvalidModel, "its attribute {} is {}, which is out of range", quote(name), extent);
  }
  return extent;
}

std::optional<ElementType> type_attribute(NodeView& node, std::string_view name) {
  const int64_t number = node.integer(name, 0);
  return number == 0 ? std::nullopt : std::optional(element_type_from_onnx(number));
}

void require_type(const Value* value, std::string_view role, std::initializer_list<ElementType> types) {
  if (std::ranges::contains(types, value->element())) return;
  fail(ErrorKind::kUnsupported, "its {} is {}, but only {} is supported", role, value->element(),
       fmt::join(types.begin(), types.end(), " or "));
}

void require_shape(NodeView& node, const Value* value, std::string_view role, const ir::Shape& shape) {
  const std::string complaint = fmt::format("the {} is {}, but must be {}", role,
                                            ir::format_shape(value->shape()), ir::format_shape(shape));
  if (value->rank() != shape.size()) fail(ErrorKind::kInvalidModel, "{}", complaint);
  for (size_t axis = 0; axis < shape.size(); ++axis)
    node.require_equal(value->shape()[axis], shape[axis], complaint);
}

}  // namespace tilefuse::frontend
