#include <algorithm>
#include <map>
#include <ranges>

#include "api/bridge.h"
#include "ir/ops/attention.h"
#include "ir/ops/collective.h"
#include "ir/ops/control.h"
#include "ir/ops/convolution.h"
#include "ir/ops/matmul.h"
#include "ir/ops/quantized.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse {
namespace {

using runtime::Buffer;

// The value of every symbol, if `dims` has them all.
std::optional<std::vector<int64_t>> bind_symbols(const ir::Signature& signature, const Dims& dims) {
  std::vector<int64_t> values(signature.input_symbol_count(), -1);
  const std::vector<std::string> names(signature.symbols.begin(),
                                       signature.symbols.begin() + std::ssize(values));
  api::check_dims(dims);
  for (const auto& [name, size] : dims) {
    const auto symbol = std::ranges::find(names, name, printable);
    if (symbol == names.end()) {
      fail(ErrorKind::kInvalidArgument, "the plan has no symbol {}; it has {}", quote(name),
           quote_list(names));
    }

    values[symbol - names.begin()] = size;
  }
  if (std::ranges::contains(values, -1)) return std::nullopt;
  signature.checks.enforce(values);
  return values;
}

class Reporter {
 public:
  Reporter(const runtime::Plan& plan, std::optional<std::vector<int64_t>> symbols, PlanReport& result,
           size_t& weight_count, std::optional<size_t> parent = std::nullopt)
      : plan_(plan),
        device_(api::find_device(plan.target)),
        symbols_(std::move(symbols)),
        result_(result),
        weight_count_(weight_count),
        first_weight_(std::exchange(weight_count, weight_count + plan.weights.size())),
        parent_(parent) {}

  void add_steps(size_t body = 0) {
    for (const runtime::Step& step : plan_.steps) {
      if (step.is_view()) continue;
      if (ir::is_control(step.op)) symbols_.reset();
      const size_t number = result_.steps.size();
      for (const runtime::Destination& destination : step.destinations)
        writers_[{destination.buffer.kind, destination.buffer.index}] = number;
      result_.steps.push_back(report(step));
      result_.steps.back().body = body;
      for (size_t i = 0; i < step.bodies.size(); ++i)
        Reporter(step.bodies[i], std::nullopt, result_, weight_count_, number).add_steps(i);
    }
    if (!symbols_) return;
    int64_t total = 0;
    for (size_t slot = 0; slot < plan_.slots.size(); ++slot) total += plan_.slot_bytes(slot, *symbols_);
    result_.arena_bytes = total;
  }

 private:
  OperandReport report(runtime::ValueId id) const {
    using Place = OperandReport::Place;
    const auto& [type, buffer, layout, is_on_device] = plan_.values[id];
    OperandReport operand{api::to_public(ir::Port{"", type}),
                          buffer.kind == Buffer::Kind::kWeight ? Place::kWeight : Place::kArena,
                          buffer.index};
    if (buffer.kind == Buffer::Kind::kWeight) operand.position += first_weight_;
    if (parent_ && buffer.kind == Buffer::Kind::kInput &&
        buffer.index < result_.steps[*parent_].inputs.size()) {
      OperandReport outer = result_.steps[*parent_].inputs[buffer.index];
      outer.tensor.shape = operand.tensor.shape;
      return outer;
    }
    if (!parent_ && (buffer.kind == Buffer::Kind::kInput || buffer.kind == Buffer::Kind::kOutput)) {
      const bool is_input = buffer.kind == Buffer::Kind::kInput;
      operand.place = is_input ? Place::kInput : Place::kOutput;
      operand.tensor.name = (is_input ? plan_.signature.inputs : plan_.signature.outputs)[buffer.index].name;
    }
    if (const auto writer = writers_.find({buffer.kind, buffer.index}); writer != writers_.end())
      operand.producer = writer->second;
    return operand;
  }

  void count_work(const runtime::Step& step, ir::Bindings symbols, StepReport& result) const {
    const auto shape_of = [&](runtime::ValueId id) {
      return ir::evaluate(plan_.values[id].type.shape, symbols);
    };
    const auto count_of = [&](runtime::ValueId id) { return static_cast<double>(shape_of(id).product()); };
    const auto whole = [](double number) { return static_cast<int64_t>(std::min(number, 0x1p62)); };
    const double results = count_of(step.outputs.front());
    double bytes = 0;
    for (const auto [position, id] : std::views::enumerate(step.inputs)) {
      double count = 1;  // What is broadcast is read once, and of a table only what is looked up.
      for (const auto [size, stride] : std::views::zip(shape_of(id), plan_.values[id].layout.strides))
        count *= stride == 0 ? 1 : static_cast<double>(size);
      const bool is_table = step.op.as<ir::Lookup>() || (position == 0 && step.op.traits().indexed_axis);
      const auto* product = step.op.as<ir::MatMul>();
      if (product && product->indexed && position > 0 &&
          std::cmp_less(position + 1, product->operand_count()))
        count *= std::min(1.0, count_of(product->indices<runtime::ValueId>(step.inputs)) /
                                   std::max(1.0, static_cast<double>(shape_of(step.inputs[1])[0])));
      bytes += (is_table ? std::min(count, results) : count) * bits_of(plan_.values[id].type.element) / 8;
    }
    result.input_bytes = whole(bytes);

    const auto last_size = [&](size_t input) {
      return static_cast<double>(shape_of(step.inputs[input]).back());
    };
    const ir::Types types = plan_.types_of(step.inputs);
    if (const auto* matmul = step.op.as<ir::MatMul>()) {
      result.multiply_adds = whole(results * last_size(0));
      result.multiplies_integers = matmul->is_integer_product(types) || matmul->rounding_block(types) > 0;
    } else if (const auto* conv = step.op.as<ir::Conv>()) {
      const runtime::ValueId image = conv->transposed ? step.inputs[0] : step.outputs[0];
      const double pixels = count_of(image) / static_cast<double>(std::max<int64_t>(shape_of(image)[1], 1));
      result.multiply_adds = whole(pixels * count_of(step.inputs[1]));
      result.multiplies_integers = conv->a.has_scale && conv->a.decoded == ElementType::kInt32;
    } else if (step.op.as<ir::Attention>()) {
      result.multiply_adds =
          whole(results / std::max(last_size(2), 1.0) * last_size(1) * (last_size(0) + last_size(2)));
    }
  }

  StepReport report(const runtime::Step& step) const {
    const runtime::Device& device = device_.executor(step.is_on_device);
    const runtime::KernelSummary summary = ir::is_control(step.op) ? runtime::KernelSummary{.is_tuned = true}
                                                                   : device.summarize(plan_, step, symbols_);
    StepReport result{.op = std::string(step.op.name()),
                      .attributes = ir::format_attributes(step.op.attributes()),
                      .nodes = step.nodes.names(),
                      .is_tuned = summary.is_tuned,
                      .tile = summary.tile,
                      .is_collective = ir::is_collective(step.op),
                      .parent = parent_,
                      .device = std::string(device.name())};
    for (const runtime::ValueId id : step.inputs) {
      result.inputs.push_back(report(id));
      const Buffer buffer = plan_.values[id].buffer;
      if (buffer.kind == Buffer::Kind::kWeight)
        result.weight_bytes += std::ssize(plan_.weights[buffer.index].data.bytes);
    }
    ir::Size bytes = 0;
    for (const runtime::ValueId id : step.outputs) {
      result.outputs.push_back(report(id));
      bytes = bytes + plan_.values[id].type.bytes();
    }
    result.is_inlinable = step.tuning.is_inlinable;
    if (symbols_) count_work(step, *symbols_, result);
    result.output_bytes = symbols_ ? bytes.evaluate(*symbols_) : bytes.constant();
    return result;
  }

  const runtime::Plan& plan_;
  const runtime::Device& device_;
  std::optional<std::vector<int64_t>> symbols_;
  PlanReport& result_;
  size_t& weight_count_;  // Of all the plans so far.
  size_t first_weight_;
  std::optional<size_t> parent_;
  std::map<std::pair<Buffer::Kind, uint32_t>, size_t> writers_;  // The last step to write each buffer.
};

int64_t weight_bytes_of(std::span<const runtime::Plan> plans) {
  int64_t total = 0;
  for (const std::span<const std::byte> weight : runtime::distinct_weights(plans))
    total += std::ssize(weight);
  return total;
}

}  // namespace

PlanReport Plan::report(const Dims& dims, int rank) const {
  if (rank < 0 || (ranks() > 1 && rank >= ranks()))
    fail(ErrorKind::kInvalidArgument, "the plan has no rank {}; its ranks are 0 to {}", rank, ranks() - 1);
  const runtime::Plan& plan = runtime::shard_of(impl_->shards, rank);
  PlanReport report;
  size_t weight_count = 0;
  Reporter(plan, bind_symbols(plan.signature, dims), report, weight_count).add_steps();
  report.weight_bytes = weight_bytes_of(impl_->shards);
  for (const runtime::Plan& shard : impl_->shards)
    report.rank_weight_bytes.push_back(weight_bytes_of({&shard, 1}));
  return report;
}

}  // namespace tilefuse
