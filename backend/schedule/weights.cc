#include "backend/schedule/weights.h"

#include <xxhash.h>

#include <string_view>
#include <unordered_map>

namespace tilefuse::schedule {
namespace {

class WeightPool {
 public:
  WeightPool(const runtime::Device& device, runtime::PlanBuilder& builder)
      : device_(device), builder_(builder) {}

  runtime::ValueId add(const ir::Tensor& tensor, std::string_view layout) {
    const runtime::Weight weight{
        tensor.type, tensor.shape, std::string(layout),
        layout == runtime::kRowMajor ? tensor.dense_bytes() : device_.pack(layout, tensor)};
    auto& alike = by_hash_[XXH3_64bits(weight.data.bytes.data(), weight.data.bytes.size())];
    for (const auto& [other, id] : alike) {
      if (other.type == weight.type && other.shape == weight.shape && other.layout == weight.layout &&
          other.data.text() == weight.data.text()) {
        return id;
      }
    }
    return alike.emplace_back(weight, builder_.add_weight(weight)).second;
  }

 private:
  const runtime::Device& device_;
  runtime::PlanBuilder& builder_;
  std::unordered_map<uint64_t, std::vector<std::pair<runtime::Weight, runtime::ValueId>>> by_hash_;
};

}  // namespace

WeightIds add_weights(std::span<ir::Node* const> nodes, const runtime::Device& device,
                      runtime::PlanBuilder& builder, const PackingProgress& progress) {
  std::vector<std::pair<const ir::Node*, size_t>> operands;
  int64_t total_bytes = 0;
  for (const ir::Node* node : nodes) {
    for (size_t operand = 0; operand < node->inputs().size(); ++operand) {
      if (!node->input(operand)->constant()) continue;
      operands.emplace_back(node, operand);
      total_bytes += node->input(operand)->type().bytes().constant_term();
    }
  }

  WeightPool pool(device, builder);
  std::map<std::pair<const ir::Value*, std::string_view>, runtime::ValueId> packed;
  WeightIds ids;
  int64_t done_bytes = 0;
  for (const auto& [node, operand] : operands) {
    const ir::Value* constant = node->input(operand);
    const std::string_view layout =
        device.preferred_layout(node->op(), ir::types_of(node->inputs()), operand);
    const auto [entry, is_new] = packed.try_emplace({constant, layout});
    if (is_new) entry->second = pool.add(*constant->constant(), layout);
    ids[{node, operand}] = entry->second;
    done_bytes += constant->type().bytes().constant_term();
    if (progress) progress(done_bytes, total_bytes);
  }
  return ids;
}

}  // namespace tilefuse::schedule
