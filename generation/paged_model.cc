#include "generation/paged_model.h"

#include <ranges>
#include <set>

#include "ir/ops/elementwise.h"
#include "ir/ops/indexing.h"
#include "ir/ops/paged_attention.h"
#include "ir/ops/quantized.h"
#include "ir/ops/transfer.h"
#include "support/error.h"

namespace tilefuse::generation {

using enum ir::paged::Input;

ModelLimits ModelLimits::of(const runtime::Plan& plan) {
  const ir::Signature& signature = plan.signature;
  const ir::Type* logits = signature.outputs.size() == 1 ? &signature.outputs[0].type : nullptr;
  const bool is_paged = std::ranges::equal(signature.symbols, ir::paged::kSymbolNames) && logits &&
                        logits->rank() == 2 && logits->shape[1].constant() > 0;
  std::optional<int64_t> context;
  std::optional<int64_t> table_rows;
  std::set<runtime::ValueId> tokens{kTokens};
  for (const runtime::Step& step : plan.steps) {
    if (const auto* attention = step.op.as<ir::PagedAttention>()) context = attention->context;
    const auto* elementwise = step.op.as<ir::Elementwise>();
    if ((step.is_view() || ir::is_transfer(step.op) ||
         (elementwise && elementwise->function == ir::Function::kCast)) &&
        tokens.contains(step.inputs[0]))
      tokens.insert(step.outputs[0]);
    const auto* gather = step.op.as<ir::Gather>();
    if ((!gather && !step.op.as<ir::Lookup>()) || !tokens.contains(step.inputs[1])) continue;
    const std::optional<int64_t> rows =
        plan.values[step.inputs[0]].type.shape[gather ? gather->axis : 1].constant();
    if (rows && (!table_rows || rows < table_rows)) table_rows = rows;
  }
  const int64_t columns = is_paged ? logits->shape[1].constant_term() : 0;
  const int64_t vocabulary = table_rows.value_or(columns);
  if (!context || !is_paged || vocabulary == 0 || signature.inputs.size() < kFirstPool)
    fail(ErrorKind::kInvalidArgument,
         "the plan has no paged cache to generate from; compile its model with --paged-kv, or paged_kv in "
         "the library");
  return {vocabulary, std::min(vocabulary, columns), *context};
}

PagedModel::PagedModel(const std::shared_ptr<const runtime::Shards>& shards, const runtime::Device& device,
                       const runtime::QueueOptions& options, int64_t blocks, int64_t block_size)
    : block_size_(block_size),
      ranks_(shards, device, options),
      advancer_(device.host(), block_size),
      inputs_(ranks_.size(), std::vector<ir::TensorView>(kFirstPool)) {
  const ir::Signature& signature = shards->front().signature;
  std::array<int64_t, ir::paged::kSymbolCount> symbols{};
  symbols[ir::paged::kBlocks] = blocks;
  symbols[ir::paged::kBlockSize] = block_size;
  // Each rank has room for all the heads, but touches only its own.
  ranks_.guard([&] {
    for (auto [member, inputs] : std::views::enumerate(inputs_)) {
      for (const ir::Port& pool : signature.inputs | std::views::drop(kFirstPool)) {
        const ir::Extents shape = ir::evaluate(pool.type.shape, symbols);
        pool_memory_.push_back(with_context(
            [&] { return fmt::format("a cache of {} blocks of {} positions", blocks, block_size); },
            [&] { return ranks_.allocate(member, ir::byte_count(pool.type.element, shape)); }));
        inputs.push_back(ir::TensorView::dense(pool.type.element, shape, pool_memory_.back().get()));
      }
    }
  });
  logits_.shape = ir::evaluate(signature.outputs.front().type.shape, symbols);
}

bool PagedModel::goes_on_as_before(Batch batch) const {
  const auto follows = [&](const BatchEntry& entry, int64_t last_first_position) {
    return !entry.sampled.empty() && std::ssize(entry.tokens) == steady_width_ &&
           entry.first_position == last_first_position + std::ssize(entry.sampled);
  };
  return std::ranges::equal(batch, steady_sequences_, {}, &BatchEntry::sequence) &&
         std::ranges::equal(batch, indices_[kPositions] | std::views::stride(steady_width_), follows);
}

void PagedModel::stage(Batch batch) {
  for (std::vector<int64_t>& values : indices_) values.clear();
  size_t table_width = 0;
  for (const BatchEntry& entry : batch) table_width = std::max(table_width, entry.blocks.size());

  for (const auto [row, entry] : std::views::enumerate(batch)) {
    const int64_t end = entry.first_position + std::ssize(entry.tokens);
    for (int64_t position = entry.first_position; position < end; ++position) {
      if (position >= end - entry.logit_count) indices_[kLogitRows].push_back(std::ssize(indices_[kTokens]));
      indices_[kTokens].push_back(entry.tokens[position - entry.first_position]);
      indices_[kPositions].push_back(position);
      indices_[kLengths].push_back(position + 1);
      indices_[kSlots].push_back(entry.blocks[position / block_size_] * block_size_ + position % block_size_);
      indices_[kTableRows].push_back(row);
    }
    std::vector<int64_t>& tables = indices_[kTables];
    tables.insert(tables.end(), entry.blocks.begin(), entry.blocks.end());
    tables.insert(tables.end(), table_width - entry.blocks.size(), -1);
  }

  for (size_t input = 0; input < kFirstPool; ++input) {
    const std::vector<int64_t>& values = indices_[input];
    const ir::Extents shape = input == kTables
                                  ? ir::Extents{std::ssize(batch), static_cast<int64_t>(table_width)}
                                  : ir::Extents{std::ssize(values)};
    for (std::vector<ir::TensorView>& inputs : inputs_)
      inputs[input] = ir::TensorView::dense(ElementType::kInt64, shape, values.data());
  }
  const ir::Extents shape{std::ssize(indices_[kLogitRows]), logits_.shape[1]};
  logits_ = ir::TensorView::dense(ElementType::kFloat32, shape,
                                  logit_memory_.reserve(ir::byte_count(ElementType::kFloat32, shape)));
  ranks_.bind_each(inputs_, {&logits_, 1});
}

std::expected<ir::TensorView, Error> PagedModel::run(Batch batch) {
  const bool advances = goes_on_as_before(batch);
  steady_sequences_.clear();
  const auto bind = [&] { advances ? advancer_.advance(batch, inputs_.front()) : stage(batch); };
  if (const std::optional<Error> error = ranks_.try_run(std::cref(bind))) return std::unexpected(*error);

  advanced_steps_ += advances ? 1 : 0;
  steady_width_ = std::ssize(batch.front().tokens);
  const auto is_steady = [&](const BatchEntry& entry) {
    return std::ssize(entry.tokens) == steady_width_ && entry.logit_count == steady_width_;
  };
  if (std::ranges::all_of(batch, is_steady)) {
    for (const BatchEntry& entry : batch) steady_sequences_.push_back(entry.sequence);
  }
  return logits_;
}

}  // namespace tilefuse::generation
