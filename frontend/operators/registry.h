#pragma once

#include <functional>
#include <map>
#include <string_view>

#include "frontend/node_view.h"
#include "ir/ops/matmul.h"

namespace tilefuse::frontend {

// A node's outputs in order, with null for one that is not supported. Most operators return just one value.
struct Results {
  // NOLINTBEGIN(google-explicit-constructor)
  template <std::convertible_to<OnnxValue> One>
  Results(One value) : values{OnnxValue(std::move(value))} {}
  Results(const ir::Values& several) : values(as_values(several)) {}
  Results(OnnxValues several) : values(std::move(several)) {}
  // NOLINTEND(google-explicit-constructor)

  ir::Values tensors() const { return as_tensors(values, "a result"); }

  OnnxValues values;
};

// Spells one ONNX operator, in every supported opset, in the IR's ops.
using OperatorImporter = std::function<Results(NodeView&)>;
using OperatorTable = std::map<std::string_view, OperatorImporter>;

// For an operator that is spelled in several ops, or has a float attribute: works in float32 where the
// inputs are in half precision, and rounds only the result.
OperatorImporter in_float32(OperatorImporter importer);

// For a node of this type that has an input of strings.
OperatorImporter on_text(std::string_view type, const OperatorImporter& importer);

// ONNX's MatMul, which also takes vectors.
ir::Value* multiply(NodeView& node, ir::Value* a, ir::Value* b, const ir::MatMul& op = {});

// One for each family of operators in the subfolders.
OperatorTable attention_operators();
OperatorTable conditional_operators();
OperatorTable convolution_operators();
OperatorTable einsum_operators();
OperatorTable elementwise_operators();
OperatorTable experimental_operators();
OperatorTable flex_attention_operators();
OperatorTable grid_operators();
OperatorTable image_operators();
OperatorTable indexing_operators();
OperatorTable linear_attention_operators();
OperatorTable linear_operators();
OperatorTable loop_operators();
OperatorTable loss_operators();
OperatorTable ml_encoder_operators();
OperatorTable ml_linear_operators();
OperatorTable ml_preprocessing_operators();
OperatorTable ml_svm_operators();
OperatorTable ml_tree_operators();
OperatorTable optional_operators();
OperatorTable placement_operators();
OperatorTable pooling_operators();
OperatorTable quantized_operators();
OperatorTable random_operators();
OperatorTable recurrent_operators();
OperatorTable reduction_operators();
OperatorTable resize_operators();
OperatorTable selection_operators();
OperatorTable sequence_operators();
OperatorTable shape_operators();
OperatorTable signal_operators();
OperatorTable tilefuse_operators();
OperatorTable vendor_operators();

// Null unless a user has registered an operator of that name.
OperatorImporter custom_operator(const std::string& name);

// Null if no built-in operator has that name. Outside ONNX's own domain, a name is DOMAIN.TYPE.
const OperatorImporter* find_operator(std::string_view name);

}  // namespace tilefuse::frontend
