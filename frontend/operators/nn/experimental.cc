// The operators that ONNX called experimental, and dropped in opset 10. ONNX Runtime still runs them.
#include "frontend/operators/common/attention_heads.h"
#include "frontend/operators/common/window_attributes.h"
#include "frontend/operators/nn/images.h"
#include "ir/ops/views.h"

namespace tilefuse::frontend {
namespace {

using ir::Value;
using enum ir::Function;

Value* scaled_input(NodeView& node, float factor) {
  require_floats(node.input(0), "input");
  return with(node, kMul, node.input(0), factor);
}

Value* scale(NodeView& node) { return scaled_input(node, node.real("scale", 1)); }

Results affine(NodeView& node) {
  return with(node, kAdd, scaled_input(node, node.real("alpha", 1)), node.real("beta", 0));
}

// alpha * function(beta * x)
OperatorImporter stretched(ir::Function function) {
  return in_float32([=](NodeView& node) {
    Value* y = node.apply(function, {scaled_input(node, node.attribute<float>("beta"))});
    return with(node, kMul, y, node.attribute<float>("alpha"));
  });
}

Results image_scaler(NodeView& node) {
  Value* x = node.input(0);
  require_rank(x, "input", 4);
  const auto biases = node.attribute<std::vector<float>>("bias");
  node.require_equal(std::ssize(biases), x->shape()[kChannelAxis], "it needs a bias for each channel");
  const ir::Tensor borrowed{
      ir::TensorView::dense(ElementType::kFloat32, {std::ssize(biases), 1, 1}, biases.data())};
  return node.apply(kAdd, {scale(node), node.constant(borrowed.cast(x->element()))});
}

// The border is (left, top, right, bottom). A scale, which is (height, width), takes the place of the last
// two.
Results crop(NodeView& node) {
  Value* x = node.input(0);
  require_rank(x, "input", 4);
  const ir::Axes border = numbers(node, "border", 4, 0);
  const ir::Axes lengths = node.has_attribute("scale") ? numbers(node, "scale", 2, 0) : ir::Axes();
  for (const int64_t i : {0, 1}) {
    const int64_t axis = kFirstSpatialAxis + i;
    const int64_t start = border[1 - i];
    const ir::Size count = lengths.empty() ? x->shape()[axis] - start - border[3 - i] : lengths[i];
    x = node.add(ir::Slice{axis, start, count}, {x});
  }
  return x;
}

Results dynamic_slice(NodeView& node) {
  return spell(node, "Slice", {node.input(0), node.input(1), node.input(2), node.optional_input(3)});
}

}  // namespace

OperatorTable experimental_operators() {
  return {
      {"Affine", in_float32(affine)},
      {"Crop", crop},
      {"DynamicSlice", dynamic_slice},
      {"ImageScaler", in_float32(image_scaler)},
      {"ParametricSoftplus", stretched(kSoftplus)},
      {"Scale", in_float32(scale)},
      {"ScaledTanh", stretched(kTanh)},
  };
}

}  // namespace tilefuse::frontend
