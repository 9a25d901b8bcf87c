#include "backend/schedule/weights.h"

#include <xxhash.h>

#include "support/mapped_files.h"

namespace tilefuse::schedule {

const runtime::Weight& WeightPool::intern(const ir::Tensor& tensor, std::string_view layout) {
  runtime::Weight weight{tensor.type, tensor.shape, std::string(layout),
                         layout == runtime::kRowMajor ? tensor.dense_bytes() : device_.pack(layout, tensor)};
  const uint64_t hash = XXH3_64bits(weight.data.bytes.data(), weight.data.bytes.size());
  for (auto [alike, end] = by_hash_.equal_range(hash); alike != end; ++alike) {
    const runtime::Weight& other = alike->second;
    if (other.type == weight.type && other.shape == weight.shape && other.layout == weight.layout &&
        other.data.text() == weight.data.text()) {
      return other;
    }
  }
  // The tensor may lie in a mapped file or in the caller's memory, which a plan must not depend on.
  if (weight.data.bytes.data() == tensor.data) weight.data = tensor.cast(tensor.type).dense_bytes();
  return by_hash_.emplace(hash, std::move(weight))->second;
}

WeightIds WeightPool::add_weights(ir::Graph& graph, std::span<ir::Node* const> nodes, const Offload& offload,
                                  runtime::PlanBuilder& builder) {
  std::map<std::pair<const ir::Value*, std::string_view>, const runtime::Weight*> packed;
  std::unordered_map<const runtime::Weight*, runtime::ValueId> added;
  WeightIds ids;
  for (ir::Node* node : nodes) {
    for (size_t operand = 0; operand < node->inputs().size(); ++operand) {
      ir::Value* input = node->input(operand);
      if (!input->constant()) continue;
      const std::string_view layout =
          device_.executor(offload.runs_on_device(*node))
              .preferred_layout(node->op(), ir::types_of(node->inputs()), operand);
      const runtime::Weight*& weight = packed[{input, layout}];
      if (!weight) weight = &intern(*input->constant(), layout);
      if (!added.contains(weight)) added[weight] = builder.add_weight(*weight);
      ids[{node, operand}] = added[weight];
      note_copied_weight(input->type().bytes().constant_term());
      done_bytes_ += input->type().bytes().constant_term();
      graph.set_input(node, operand,
                      graph.add_constant({ir::TensorView::dense(weight->type, weight->shape, nullptr)}));
      graph.erase_if_unused(input);
      if (progress_) progress_(done_bytes_, total_bytes_);
    }
  }
  return ids;
}

int64_t constant_bytes(std::span<ir::Node* const> nodes) {
  int64_t bytes = 0;
  for (const ir::Node* node : nodes) {
    for (const ir::Value* input : node->inputs()) {
      if (input->constant()) bytes += input->type().bytes().constant_term();
    }
    for (const ir::Graph& body : node->bodies) bytes += constant_bytes(body.sorted_nodes());
  }
  return bytes;
}

}  // namespace tilefuse::schedule
