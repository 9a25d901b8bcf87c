#include "generation/running/encoder.h"

#include <ranges>

#include "ir/paged_inputs.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::generation {
namespace {

using ir::paged::kHiddenStates;

constexpr std::string_view kMask = "attention_mask";

// A copy with the input's type, and with an axis for the batch.
ir::Tensor fitted(ir::Tensor tensor, const ir::Port& port) {
  const ir::Type& wanted = port.type;
  const ir::Extents given = tensor.shape;
  if (tensor.rank() + 1 == wanted.rank()) {
    ir::Extents shape{1};
    for (const int64_t size : given) shape.push_back(size);
    tensor = {tensor.broadcast_to(shape), tensor.owner};
  }
  const auto suits = [](int64_t size, const ir::Size& axis) {
    return size > 0 && axis.constant().value_or(size) == size;
  };
  if (is_float(tensor.type) != is_float(wanted.element) || tensor.rank() == 0 || tensor.shape[0] != 1 ||
      !std::ranges::equal(tensor.shape, wanted.shape, suits)) {
    fail(ErrorKind::kInvalidArgument, "the encoder's input {} is {}{}, but must be one item of {}",
         quote(port.name), tensor.type, format_list(given), wanted);
  }
  return tensor.cast(wanted.element);
}

void check_no_padding(const ir::Tensor& mask) {
  ir::for_each_index(mask.shape, [&](const ir::Extents& index) {
    if (mask.get(index).as_real() != 1)
      fail(ErrorKind::kInvalidArgument,
           "the encoder's {} hides a position; a request has one item, so leave its padding out", kMask);
  });
}

}  // namespace

ir::Tensor filled(ElementType type, const ir::Extents& shape, int64_t number) {
  const ir::Tensor scalar = ir::Tensor::scalar(type, ir::Scalar::integer(number));
  return ir::Tensor{scalar.broadcast_to(shape)}.cast(type);
}

std::optional<ir::Tensor> Source::input_for(const ir::Port& port) const {
  if (port.name == kHiddenStates) return hidden_states;
  if (port.name == ir::paged::kEncoderMask) return filled(port.type.element, {1, length()}, 1);
  return std::nullopt;
}

std::vector<ir::Tensor> Entry::run(std::span<const ir::Tensor> inputs) {
  std::vector<ir::Tensor> outputs;
  ranks_.run(std::vector<ir::TensorView>(inputs.begin(), inputs.end()),
             [&](std::span<ir::TensorView> wanted) {
               for (ir::TensorView& view : wanted)
                 view = outputs.emplace_back(ir::Tensor::allocate(view.type, view.shape));
             });
  return outputs;
}

std::optional<Encoder> Encoder::of(const runtime::Plan& plan, const runtime::Device& device, int threads) {
  const runtime::Plan* project = plan.entry(ir::paged::kProject);
  const std::vector<ir::Port>& inputs = (project ? *project : plan).signature.inputs;
  const auto port = std::ranges::find(inputs, kHiddenStates, &ir::Port::name);
  if (port == inputs.end() || port->type.rank() != 3) return std::nullopt;
  Encoder encoder(*port);
  if (const runtime::Plan* encode = plan.entry(ir::paged::kEncode))
    encoder.entry_.emplace(*encode, device, threads);
  return encoder;
}

Source Encoder::encode(const NamedTensors& given) {
  const bool runs = entry_ && !given.contains(kHiddenStates);
  const std::span<const ir::Port> ports =
      runs ? entry_->signature().inputs : std::span(&std::as_const(hidden_states_), 1);
  const auto refuse = [&](std::string_view problem, std::string_view name) {
    const auto names = std::ranges::to<std::vector>(ports | std::views::transform(&ir::Port::name));
    fail(ErrorKind::kInvalidArgument, "the encoder {} {}; a request's encoder inputs are {}", problem,
         quote(name), quote_list(names));
  };
  for (const auto& [name, tensor] : given) {
    if (name == kMask) check_no_padding(tensor);
    if (name != kMask && !std::ranges::contains(ports, name, &ir::Port::name)) refuse("has no input", name);
  }

  std::vector<ir::Tensor> inputs(ports.size());
  std::optional<ir::Extents> positions;
  for (auto [input, port] : std::views::zip(inputs, ports)) {
    if (port.name == kMask) continue;
    if (!given.contains(port.name)) refuse("needs", port.name);
    input = fitted(given.at(port.name), port);
    if (!positions && input.rank() >= 2) positions = input.shape.first(2);
  }
  if (!runs) return {inputs.front()};
  for (auto [input, port] : std::views::zip(inputs, ports)) {
    if (port.name == kMask) input = filled(port.type.element, positions.value_or(ir::Extents()), 1);
  }
  const std::vector<ir::Tensor> outputs = with_context("the encoder", [&] { return entry_->run(inputs); });
  if (outputs.empty()) fail(ErrorKind::kInvalidPlan, "its encoder has no output");
  return {fitted(outputs.front(), hidden_states_)};
}

}  // namespace tilefuse::generation
