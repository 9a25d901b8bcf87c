#include "generation/running/unpaged_runner.h"

#include <numeric>
#include <ranges>

#include "support/error.h"
#include "support/text.h"

namespace tilefuse::generation {

using Role = ir::DecoderPorts::Role;

UnpagedRunner::UnpagedRunner(const std::shared_ptr<const runtime::Shards>& shards,
                             const runtime::Device& device, const runtime::QueueOptions& options)
    : plan_(shards->front()),
      ports_(ir::DecoderPorts::of(plan_.signature)),
      ranks_(shards, device, options),
      pasts_(ports_.inputs.size()) {}

// An axis whose size the present knows has that size. Of the others, the first is the batch, and the rest
// count positions. A recurrent state has none of those, and starts as zeros.
ir::Tensor UnpagedRunner::first_past(size_t input, const Source* source) const {
  const ir::Type& type = plan_.signature.inputs[input].type;
  const ir::Shape& present = plan_.signature.outputs[ports_.inputs[input].present.value()].type.shape;
  const ir::Size& batch = plan_.signature.outputs[ports_.logits].type.shape[0];
  ir::Extents shape;
  for (const auto [own, later] : std::views::zip(type.shape, present))
    shape.push_back(
        own.constant().value_or(later.constant().value_or(shape.empty() || own == batch ? 1 : 0)));
  // The first step ignores an encoder's past, whose length may have to be that of the encoder all the same.
  if (source && ports_.inputs[input].is_written_once && shape.size() == 4) shape[2] = source->length();
  return filled(type.element, shape, 0);
}

// A model with a window may hand back only its last positions.
int64_t UnpagedRunner::kept_positions(int64_t past) const {
  std::optional<int64_t> most;
  for (const auto [tensor, input, port] : std::views::zip(pasts_, ports_.inputs, plan_.signature.inputs)) {
    if (past > 0 && input.present && !input.is_written_once && tensor.rank() == 4 &&
        !port.type.shape[2].constant())
      most = std::max(most.value_or(0), tensor.shape[2]);
  }
  return std::min(past, most.value_or(past));
}

ir::Tensor UnpagedRunner::input_for(size_t input, int64_t past, int64_t end, const Source* source) const {
  const ir::Port& port = plan_.signature.inputs[input];
  const auto row_of = [&](std::span<const int64_t> numbers) {
    const ir::Tensor vector = ir::Tensor::of_integers(numbers);
    return ir::Tensor{
        vector.broadcast_to(port.type.rank() == 1 ? vector.shape : ir::Extents{1, vector.count()})}
        .cast(port.type.element);
  };
  switch (ports_.inputs[input].role) {
    case Role::kTokens: return row_of(std::span(tokens_).subspan(past, end - past));
    case Role::kMask: return filled(port.type.element, {1, kept_positions(past) + end - past}, 1);
    case Role::kPositions:
    case Role::kCachePositions: return row_of(std::ranges::to<std::vector>(std::views::iota(past, end)));
    case Role::kUsesCache:
      return filled(port.type.element, port.type.rank() == 0 ? ir::Extents() : ir::Extents{1},
                    past > 0 ? 1 : 0);
    case Role::kPast: return past > 0 ? pasts_[input] : first_past(input, source);
    case Role::kFromEncoder: break;
  }
  if (!source) fail(ErrorKind::kInvalidArgument, "nothing gives its input {}", quote(port.name));
  return source->input_for(port).value();
}

std::expected<ir::Tensor, Error> UnpagedRunner::run_tokens(int64_t past, int64_t end, const Source* source) {
  std::vector<ir::Tensor> inputs;
  std::vector<ir::Tensor> outputs;
  const auto allocate = [&](ElementType type, const ir::Extents& shape) -> ir::TensorView {
    return outputs.emplace_back(ir::Tensor::allocate(type, shape));
  };
  const auto views_of_inputs = [&] {
    for (size_t input = 0; input < pasts_.size(); ++input)
      inputs.push_back(input_for(input, past, end, source));
    return std::vector<ir::TensorView>(inputs.begin(), inputs.end());
  };
  if (plan_.has_foreseeable_outputs()) {
    const std::optional<Error> error = ranks_.try_run([&] {
      const std::vector<ir::TensorView> views = views_of_inputs();
      std::vector<ir::TensorView> results;
      for (const auto [port, shape] : std::views::zip(plan_.signature.outputs, ranks_.output_shapes(views)))
        results.push_back(allocate(port.type.element, shape));
      ranks_.bind(views, results);
    });
    if (error) return std::unexpected(*error);
  } else {
    try {
      ranks_.run(views_of_inputs(), [&](std::span<ir::TensorView> wanted) {
        for (ir::TensorView& view : wanted) view = allocate(view.type, view.shape);
      });
    } catch (const Error& error) {
      if (!runtime::is_fault_of_inputs(error)) throw;
      return std::unexpected(error);
    }
  }
  const ir::Tensor& logits = outputs[ports_.logits];
  if (logits.shape[0] != 1)
    return std::unexpected(Error(ErrorKind::kInvalidArgument, "its logits are not those of one sequence"));
  for (auto [kept, input] : std::views::zip(pasts_, ports_.inputs)) {
    if (input.present && (past == 0 || !input.is_written_once)) kept = outputs[*input.present];
  }
  return ir::Tensor{logits.at({0}), logits.owner};
}

std::expected<ir::TensorView, Error> UnpagedRunner::run(Batch batch) {
  const BatchEntry& entry = batch.front();
  tokens_.resize(entry.first_position);
  tokens_.insert(tokens_.end(), entry.tokens.begin(), entry.tokens.end());
  const bool has_past = ports_.has(Role::kPast);
  const auto tokens =
      std::ranges::find(ports_.inputs, Role::kTokens, &ir::DecoderPorts::Input::role) - ports_.inputs.begin();
  const bool takes_single_tokens = has_past && plan_.signature.inputs[tokens].type.shape[1] == 1;

  const int64_t first_wanted = entry.end() - entry.logit_count;
  logits_ = ir::Tensor::allocate(
      ElementType::kFloat32,
      {entry.logit_count, plan_.signature.outputs[ports_.logits].type.shape[2].constant_term()});
  for (int64_t past = has_past ? entry.first_position : 0; past < entry.end();) {
    const int64_t end = takes_single_tokens ? past + 1 : entry.end();
    const std::expected<ir::Tensor, Error> rows = run_tokens(past, end, entry.source);
    if (!rows) return rows;
    // Some give only the last token's.
    const int64_t wanted = std::max<int64_t>(end - std::max(first_wanted, past), 0);
    if (rows->shape[0] < wanted)
      return std::unexpected(Error(ErrorKind::kInvalidArgument, "it does not give logits for each token"));
    if (wanted > 0)
      ir::copy_elements(rows->narrowed(0, rows->shape[0] - wanted, wanted),
                        logits_.narrowed(0, end - wanted - first_wanted, wanted));
    past = end;
  }
  return logits_;
}

}  // namespace tilefuse::generation
