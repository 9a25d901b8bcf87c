#include "frontend/operators/registry.h"

namespace tilefuse::frontend {

OperatorImporter in_float32(OperatorImporter importer) {
  return [importer = std::move(importer)](NodeView& node) {
    const std::optional<ElementType> half = node.widen_half_inputs();
    ir::Value* result = importer(node).tensors().front();
    return half ? node.cast(result, *half) : result;
  };
}

const OperatorImporter* find_operator(std::string_view name) {
  static const OperatorTable table = [] {
    OperatorTable all;
    for (const auto group : {attention_operators,
                             conditional_operators,
                             convolution_operators,
                             einsum_operators,
                             elementwise_operators,
                             experimental_operators,
                             flex_attention_operators,
                             grid_operators,
                             image_operators,
                             indexing_operators,
                             linear_attention_operators,
                             linear_operators,
                             loop_operators,
                             loss_operators,
                             ml_encoder_operators,
                             ml_linear_operators,
                             ml_preprocessing_operators,
                             ml_svm_operators,
                             ml_tree_operators,
                             optional_operators,
                             placement_operators,
                             pooling_operators,
                             quantized_operators,
                             random_operators,
                             recurrent_operators,
                             reduction_operators,
                             resize_operators,
                             selection_operators,
                             sequence_operators,
                             shape_operators,
                             signal_operators,
                             tilefuse_operators,
                             vendor_operators}) {
      all.merge(group());
    }
    return all;
  }();
  const auto found = table.find(name);
  return found == table.end() ? nullptr : &found->second;
}

}  // namespace tilefuse::frontend
