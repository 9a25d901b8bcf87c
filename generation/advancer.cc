#include "generation/advancer.h"

#include "ir/ops/kv_cache.h"
#include "ir/paged_inputs.h"
#include "runtime/plan_builder.h"

namespace tilefuse::generation {
namespace {

// A plan of one AdvanceStep, with the op's own inputs and outputs.
runtime::LocalRanks ranks_for(const runtime::Device& device, int64_t block_size, bool has_drafts) {
  ir::Signature signature;
  const ir::Size rows = signature.add_symbol("rows");
  const ir::Size sequences = signature.add_symbol("sequences");
  std::vector<ir::Shape> shapes{{rows}, {sequences, signature.add_symbol("width")},      {rows}, {rows},
                                {rows}, {sequences, signature.add_symbol("table_width")}};
  if (has_drafts) shapes.insert(shapes.end(), {{sequences, signature.add_symbol("drafts")}, {sequences}});

  runtime::Step step{.op = ir::AdvanceStep{block_size}, .nodes = {"advance"}};
  for (const ir::Shape& shape : shapes) {
    step.inputs.push_back(static_cast<runtime::ValueId>(signature.inputs.size()));
    signature.inputs.push_back({"", {ElementType::kInt64, shape}});
  }
  for (uint32_t output = 0; output < ir::AdvanceStep::kAdvanced.size(); ++output)
    step.destinations.push_back({{runtime::Buffer::Kind::kOutput, output}, {0}});

  runtime::PlanBuilder builder(device, std::move(signature));
  for (const runtime::ValueId result : builder.add_step(std::move(step))) builder.add_output("", result);
  const auto shards = std::make_shared<runtime::Shards>();
  shards->push_back(std::move(builder).finish());
  return {shards, device, {.threads = 1}};
}

}  // namespace

Advancer::Advancer(const runtime::Device& device, int64_t block_size)
    : plain_(ranks_for(device, block_size, false)), speculative_(ranks_for(device, block_size, true)) {}

void Advancer::advance(Batch batch, std::span<const ir::TensorView> inputs) {
  const int64_t width = std::ssize(batch.front().tokens);
  sampled_.clear();
  drafts_.clear();
  accepted_.clear();
  for (const BatchEntry& entry : batch) {
    sampled_.insert(sampled_.end(), entry.sampled.begin(), entry.sampled.end());
    sampled_.insert(sampled_.end(), width - entry.sampled.size(), -1);
    drafts_.insert(drafts_.end(), entry.tokens.begin() + 1, entry.tokens.end());
    accepted_.push_back(std::ssize(entry.sampled) - 1);
  }

  const int64_t sequences = std::ssize(batch);
  const auto view = [](const std::vector<int64_t>& values, const ir::Extents& shape) {
    return ir::TensorView::dense(ElementType::kInt64, shape, values.data());
  };
  const std::array advanced{inputs[ir::paged::kTokens], inputs[ir::paged::kPositions],
                            inputs[ir::paged::kLengths], inputs[ir::paged::kSlots]};
  const std::array operands{advanced[0],
                            view(sampled_, {sequences, width}),
                            advanced[1],
                            advanced[2],
                            advanced[3],
                            inputs[ir::paged::kTables],
                            view(drafts_, {sequences, width - 1}),
                            view(accepted_, {sequences})};
  runtime::LocalRanks& ranks = width > 1 ? speculative_ : plain_;
  ranks.bind(std::span(operands).first(width > 1 ? operands.size() : ir::AdvanceStep::kDrafts), advanced);
  ranks.execute();
}

}  // namespace tilefuse::generation
