#include "generation/running/paged_runner.h"

#include <bit>
#include <ranges>

#include "ir/ops/recurrent_state.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::generation {
namespace {

using enum ir::paged::Index;
using Kind = StateInfo::Kind;

size_t input_named(const ir::Signature& signature, std::string_view name) {
  return std::ranges::find(signature.inputs, name, &ir::Port::name) - signature.inputs.begin();
}

ir::Extents shape_of_state(const ir::Signature& signature, size_t input, const StateLayout& layout) {
  std::vector<int64_t> symbols;
  for (const std::string& name : signature.symbols)
    symbols.push_back(name == ir::paged::kBlocks       ? layout.blocks
                      : name == ir::paged::kBlockSize  ? layout.block_size
                      : name == ir::paged::kStateSlots ? layout.slots
                                                       : 0);
  return ir::evaluate(signature.inputs[input].type.shape, symbols);
}

// The inputs that a device's own steps write to. The other states lie in the host's memory.
std::vector<bool> states_on_device(const runtime::Plan& plan) {
  std::vector<bool> is_there(plan.signature.inputs.size());
  for (const runtime::Step& step : plan.steps) {
    for (const auto [operand, id] : std::views::enumerate(step.inputs)) {
      if (step.is_on_device && step.op.writes_to(operand)) is_there[plan.values[id].buffer.index] = true;
    }
  }
  return is_there;
}

}  // namespace

std::map<Kind, int64_t> unit_bytes(const ir::Signature& signature, const DecoderInfo& decoder,
                                   int64_t block_size) {
  std::map<Kind, int64_t> bytes;
  for (const StateInfo& state : decoder.states) {
    const size_t input = input_named(signature, state.input);
    bytes[state.kind] +=
        ir::byte_count(signature.inputs[input].type.element,
                       shape_of_state(signature, input, {.block_size = block_size, .blocks = 1, .slots = 1}));
  }
  return bytes;
}

PagedRunner::PagedRunner(const std::shared_ptr<const runtime::Shards>& shards, const DecoderInfo& decoder,
                         const StateLayout& layout, const runtime::Device& device,
                         const runtime::QueueOptions& options)
    : signature_(shards->front().signature),
      layout_(layout),
      ranks_(shards, device, options),
      inputs_(ranks_.size(), std::vector<ir::TensorView>(signature_.inputs.size())) {
  const runtime::Plan& own = runtime::shard_of(*shards, ranks_.first_rank());
  if (const runtime::Plan* project = own.entry(ir::paged::kProject))
    project_.emplace(*project, device, options.threads);
  if (layout.has_written_once && !project_)
    fail(ErrorKind::kInvalidPlan, "nothing computes the states of its encoder");
  for (const StateInfo& state : decoder.states)
    state_inputs_[state.input] = input_named(signature_, state.input);
  for (const auto [input, port] : std::views::enumerate(signature_.inputs)) {
    if (state_inputs_.contains(port.name)) continue;
    const auto* name = std::ranges::find(ir::paged::kIndexNames, port.name);
    if (name == ir::paged::kIndexNames.end())
      fail(ErrorKind::kInvalidPlan, "its input {} is no state, and no index that this release knows",
           quote(port.name));
    index_inputs_.emplace_back(static_cast<Index>(name - ir::paged::kIndexNames.begin()), input);
  }
  const ir::Type* logits = signature_.outputs.size() == 1 ? &signature_.outputs[0].type : nullptr;
  if (!logits || logits->rank() != 2 || logits->shape[1].constant() <= 0)
    fail(ErrorKind::kInvalidPlan, "its output is not a matrix of logits");
  ranks_.guard([&] {
    allocate_states(decoder, *shards);
    const runtime::DiscreteDevice* discrete = runtime::as_discrete(device);
    for (int member = 0; discrete && member < std::ssize(inputs_); ++member)
      gpus_.push_back(discrete->open(ranks_.first_rank() + member));
  });
  if (!gpus_.empty() && !runtime::touched_by_host(own).back())
    shortlist_.emplace(*gpus_.front(), decoder.vocabulary);
}

// Each rank has room for all the heads, but touches only its own.
void PagedRunner::allocate_states(const DecoderInfo& decoder, const runtime::Shards& shards) {
  const auto describe = [&] {
    return fmt::format("a cache of {} blocks of {} positions", layout_.blocks, layout_.block_size);
  };
  for (auto [member, inputs] : std::views::enumerate(inputs_)) {
    const std::vector<bool> is_on_device =
        states_on_device(runtime::shard_of(shards, ranks_.first_rank() + member));
    for (const StateInfo& state : decoder.states) {
      const size_t input = state_inputs_[state.input];
      const ElementType type = signature_.inputs[input].type.element;
      const ir::Extents shape = shape_of_state(signature_, input, layout_);
      state_memory_.push_back(with_context(describe, [&] {
        const int64_t bytes = ir::byte_count(type, shape);
        return is_on_device[input] ? ranks_.allocate(member, bytes) : reserve_pages(bytes);
      }));
      inputs[input] = ir::TensorView::dense(type, shape, state_memory_.back().get());
    }
  }
}

std::vector<ir::TensorView> PagedRunner::states() const {
  std::vector<ir::TensorView> views;
  for (const size_t input : std::views::values(state_inputs_)) views.push_back(inputs_.front()[input]);
  return views;
}

void PagedRunner::write_source(const BatchEntry& entry) {
  const ir::Signature& signature = project_.value().signature();
  std::vector<ir::Tensor> arguments;
  for (const ir::Port& port : signature.inputs)
    arguments.push_back(entry.source->input_for(port).value_or(ir::Tensor()));
  for (const auto [port, result] : std::views::zip(signature.outputs, project_.value().run(arguments))) {
    const auto state = state_inputs_.find(port.name);
    if (state == state_inputs_.end()) fail(ErrorKind::kInvalidPlan, "it has no state {}", quote(port.name));
    // Keys lie across a block, and values along it.
    const bool holds_keys = signature_.inputs[state->second].type.shape.back().as_symbol().has_value();
    for (const auto [member, inputs] : std::views::enumerate(inputs_)) {
      const ir::TensorView& stored = inputs[state->second];
      const ir::TensorView pool =
          stored.rank() != 4 ? ir::TensorView()
                             : stored.transposed(holds_keys ? ir::Axes{1, 0, 3, 2} : ir::Axes{1, 0, 2, 3});
      if (pool.rank() != 4 ||
          pool.shape.first(3) != ir::Extents{layout_.blocks, pool.shape[1], layout_.block_size} ||
          result.shape != ir::Extents{1, pool.shape[1], entry.source->length(), pool.shape[3]})
        fail(ErrorKind::kInvalidArgument, "the encoder's result does not suit the state {}",
             quote(port.name));
      for (int64_t first = 0; const int64_t block : entry.source_blocks) {
        const int64_t count = std::min(layout_.block_size, entry.source->length() - first);
        const ir::TensorView from = result.at({0}).narrowed(1, first, count);
        const ir::TensorView to = pool.at({block}).narrowed(1, 0, count);
        const bool is_on_gpu = !gpus_.empty() && gpus_[member]->is_device_memory(to.data);
        is_on_gpu ? gpus_[member]->upload(from, to) : ir::copy_elements(from, to);
        first += count;
      }
    }
  }
}

void PagedRunner::add_tokens(const BatchEntry& entry, int64_t row) {
  const int64_t size = layout_.block_size;
  for (const auto [offset, token] : std::views::enumerate(entry.tokens)) {
    const int64_t position = entry.first_position + offset;
    const auto slot_in = [&](std::span<const int64_t> blocks) {
      return blocks.empty() ? -1 : blocks[position / size] * size + position % size;
    };
    if (position >= entry.end() - entry.logit_count)
      indices_[kLogitRows].push_back(std::ssize(indices_[kTokens]));
    indices_[kTokens].push_back(token);
    indices_[kPositions].push_back(position);
    indices_[kLengths].push_back(position + 1);
    indices_[kSlots].push_back(slot_in(layout_.has_paged ? entry.blocks : entry.window_blocks));
    indices_[kWindowSlots].push_back(slot_in(entry.window_blocks));
    indices_[kTableRows].push_back(row);
    indices_[kIsLong].push_back(entry.is_long ? 1 : 0);
    indices_[kSourceLengths].push_back(entry.source ? entry.source->length() : 0);
    indices_[kStateReads].push_back(offset > 0                     ? ir::StateSlots::kContinue
                                    : entry.state_read == kNoBlock ? ir::StateSlots::kZeros
                                                                   : entry.state_read);
    indices_[kStateWrites].push_back(entry.state_writes.empty() ? kNoBlock : entry.state_writes[offset]);
  }
}

// A table's width is a power of two, since a new width binds every kernel again.
ir::Extents PagedRunner::add_table(Index index, Batch batch, std::span<const int64_t> BatchEntry::* blocks) {
  size_t width = 0;
  for (const BatchEntry& entry : batch)
    width =
        std::max(width, index == kSourceTables ? entry.source_blocks.size()
                                               : std::max(entry.blocks.size(), entry.window_blocks.size()));
  width = std::bit_ceil(width);
  std::vector<int64_t>& table = indices_[index];
  for (const BatchEntry& entry : batch) {
    table.insert(table.end(), (entry.*blocks).begin(), (entry.*blocks).end());
    table.insert(table.end(), width - (entry.*blocks).size(), kNoBlock);
  }
  return {std::ssize(batch), static_cast<int64_t>(width)};
}

void PagedRunner::bind(Batch batch) {
  for (std::vector<int64_t>& values : indices_) values.clear();
  for (const auto [row, entry] : std::views::enumerate(batch)) {
    if (project_ && entry.source && entry.first_position == 0) write_source(entry);
    add_tokens(entry, row);
  }
  for (const auto& [index, input] : index_inputs_) {
    const ir::Extents shape =
        index == kTables
            ? add_table(index, batch, layout_.has_paged ? &BatchEntry::blocks : &BatchEntry::window_blocks)
        : index == kWindowTables ? add_table(index, batch, &BatchEntry::window_blocks)
        : index == kSourceTables ? add_table(index, batch, &BatchEntry::source_blocks)
                                 : ir::Extents{std::ssize(indices_[index])};
    for (std::vector<ir::TensorView>& inputs : inputs_)
      inputs[input] = ir::TensorView::dense(ElementType::kInt64, shape, indices_[index].data());
  }
  const ir::Extents shape{std::ssize(indices_[kLogitRows]),
                          signature_.outputs[0].type.shape[1].constant_term()};
  std::byte* memory = shortlist_ ? shortlist_->reserve(batch, shape) : nullptr;
  if (!memory) memory = logit_memory_.reserve(ir::byte_count(ElementType::kFloat32, shape));
  logits_ = ir::TensorView::dense(ElementType::kFloat32, shape, memory);
  ranks_.bind_each(inputs_, {&logits_, 1});
}

std::expected<ir::TensorView, Error> PagedRunner::run(Batch batch) {
  const auto bind_batch = [&] { bind(batch); };
  if (const std::optional<Error> error = ranks_.try_run(std::cref(bind_batch)))
    return std::unexpected(*error);
  return shortlist_ ? shortlist_->take(logits_) : logits_;
}

}  // namespace tilefuse::generation
