#include "frontend/boundary.h"

#include <algorithm>
#include <ranges>

#include "frontend/onnx/tensor_proto.h"
#include "frontend/operators/common/sequences.h"
#include "ir/model_info.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::frontend {
namespace {

using Kind = ValueInfo::Kind;

ValueInfo info_of(const OnnxValueInfo& declared) {
  if (!declared.kind)
    fail(ErrorKind::kUnsupported, "only tensors, and sequences and optionals of tensors, are supported");
  if (declared.is_text && (declared.is_optional || declared.kind != Kind::kTensor))
    fail(ErrorKind::kUnsupported, "strings are not supported in a sequence or an optional");
  const ElementType type =
      declared.is_text ? ElementType::kInt64 : element_type_from_onnx(declared.element_type);
  return {declared.name, *declared.kind, declared.is_optional, type, declared.is_text, declared.shape};
}

// For a declaration that the import may never need, or will report in its own time.
std::optional<ValueInfo> info_if_supported(const std::function<ValueInfo()>& describe) {
  try {
    return describe();
  } catch (const Error&) {
    return std::nullopt;
  }
}

CommonShape common_shape(const std::optional<std::vector<Dim>>& declared) {
  if (!declared) return {false};
  CommonShape::Sizes sizes;
  for (const Dim& axis : *declared) {
    const auto* size = std::get_if<int64_t>(&axis);
    sizes.push_back(size ? std::optional(*size) : std::nullopt);
  }
  return {false, sizes};
}

// A size that is known stands. For the others, the model's own words come first.
std::vector<Dim> output_shape(const ir::Shape& shape, const OnnxValueInfo& declared,
                              const ir::Signature& signature) {
  const bool fits = declared.shape && declared.shape->size() == shape.size();
  std::vector<Dim> axes;
  for (const ir::Size& size : shape) {
    const Dim own = fits ? (*declared.shape)[axes.size()] : Dim();
    axes.push_back(size.constant() || own == Dim() ? ir::declared(size, signature) : own);
  }
  return axes;
}

bool has_symbol(const ir::Graph& graph, const std::string& name) {
  return std::ranges::contains(graph.signature().symbols, name) ||
         std::ranges::any_of(graph.controls(), [&](const ir::Node* node) {
           return std::ranges::any_of(node->bodies,
                                      [&](const ir::Graph& body) { return has_symbol(body, name); });
         });
}

}  // namespace

bool Boundary::takes(const OnnxModel& model, const OnnxValueInfo& input) const {
  return !model.body.initializers.contains(input.name) || options_.kept_inputs.contains(input.name);
}

ValueInfo Boundary::input_info(const OnnxValueInfo& input) const {
  ValueInfo info = info_of(input);
  if (const auto given = options_.shapes.find(input.name); given != options_.shapes.end())
    info.shape = given->second;
  if (!info.shape) return info;
  ir::check_rank(info.shape->size());
  for (size_t position = 0; Dim& axis : *info.shape) {
    const auto pinned = pinned_.find(ir::symbol_name(info.name, position++, axis));
    if (pinned != pinned_.end() && !std::holds_alternative<int64_t>(axis)) axis = pinned->second;
  }
  return info;
}

void Boundary::declare(const OnnxModel& model) {
  state_.model = model.info;
  state_.hints.insert(options_.hints.begin(), options_.hints.end());
  for (const OnnxValueInfo& input : model.inputs) {
    const std::optional<ValueInfo> info = info_if_supported([&] { return input_info(input); });
    if (!info) continue;
    (takes(model, input) ? state_.model.inputs : state_.model.overridable).push_back(*info);
    if (takes(model, input) && !info->shape && state_.doubt.empty())
      state_.doubt =
          fmt::format("the model declares no shape for input {}, so give it one", quote(input.name));
  }
  for (const OnnxValueInfo& output : model.outputs) {
    // Many outputs have no type. They must not throw: unwinding takes a lock that a forked child would
    // inherit.
    const std::optional<ValueInfo> info =
        output.kind ? info_if_supported([&] { return info_of(output); }) : std::nullopt;
    state_.model.outputs.push_back(info.value_or(ValueInfo{output.name}));
  }
  for (const std::string& text : model.strings) state_.strings.intern(text);
  if (std::ranges::any_of(state_.model.inputs, &ValueInfo::is_text))
    state_.model.strings = state_.strings.strings();
}

ir::Size Boundary::symbol_named(const std::string& name) {
  const auto [entry, is_new] = axes_.try_emplace(name);
  if (is_new) {
    const auto pinned = pinned_.find(name);
    entry->second = pinned != pinned_.end() ? pinned->second : graph_.signature().add_symbol(name);
  }
  return entry->second;
}

ir::Value* Boundary::add_tensor(ir::Port port, const std::vector<Dim>& shape) {
  ir::Type& type = port.type;
  for (const Dim& axis : shape) {
    const auto* size = std::get_if<int64_t>(&axis);
    type.shape.push_back(size ? *size : symbol_named(ir::symbol_name(port.name, type.rank(), axis)));
  }
  if (const auto extents = ir::fixed(type.shape)) ir::byte_count(type.element, *extents);
  return graph_.add_input(port.name, type);
}

OnnxValue Boundary::add_input(const OnnxValueInfo& input) {
  const ValueInfo info = input_info(input);
  const std::vector<ir::Port> ports = ir::ports_of({&info, 1});
  if (ports.size() == 1) {
    if (!info.shape) fail(ErrorKind::kUnsupported, "its rank is unknown");
    const auto given = options_.shapes.find(input.name);
    ir::Value* tensor =
        add_tensor(ports.front(), given != options_.shapes.end() ? given->second : input.shape.value());
    return info.is_text ? OnnxValue(Text{tensor}) : tensor;
  }
  ir::Value* is_present = info.is_optional ? add_tensor(ports.front(), {}) : nullptr;
  ir::Value* data = add_tensor(ports[ports.size() - 2], {Dim()});
  ir::Value* index = add_tensor(ports.back(), {Dim(), kSequenceIndexWidth});
  Sequence content{info.type, {Packed{data, index, common_shape(info.shape)}}};
  if (!is_present) return content;
  return Optional{is_present, std::move(content), info.kind == Kind::kTensor};
}

void Boundary::add_outputs(std::span<const OnnxValueInfo> declared, const OnnxValues& values) {
  ModelInfo& model = state_.model;
  for (auto [output, value, info] : std::views::zip(declared, OnnxValues(values), model.outputs)) {
    if (is_omitted(value)) fail(ErrorKind::kInvalidModel, "output {} has no value", quote(output.name));
    NodeView node(graph_, output.name, 0, {}, {}, {}, state_);
    // A loop may start with an optional and end with its content.
    if (const auto* optional = std::get_if<Optional>(&value); optional && output.kind && !output.is_optional)
      value = content_of(node, *optional);
    info = {.name = output.name, .is_text = std::holds_alternative<Text>(value), .shape = output.shape};
    if (Sequence* sequence = sequence_in(value)) {
      sequence->parts = {pack(node, *sequence)};
      const auto* optional = std::get_if<Optional>(&value);
      info.kind = optional && optional->holds_tensor ? Kind::kTensor : Kind::kSequence;
      info.is_optional = optional != nullptr;
      info.type = sequence->element;
    } else if (const auto* maps = std::get_if<Maps>(&value)) {
      info = {output.name, Kind::kMaps, false,      maps->values->element(),
              false,       {},          maps->keys, maps->has_text_keys};
    } else {
      const ir::Value* tensor = tensors_in({value}).front();
      info.type = tensor->element();
      info.shape = output_shape(tensor->shape(), output, graph_.signature());
    }
    for (const auto& [port, tensor] : std::views::zip(ir::ports_of({&info, 1}), tensors_in({value})))
      graph_.add_output(port.name, tensor);
  }
  const auto has_text = [](const ValueInfo& value) { return value.is_text || value.has_text_keys; };
  if (std::ranges::any_of(model.inputs, has_text) || std::ranges::any_of(model.outputs, has_text))
    model.strings = state_.strings.strings();
}

void Boundary::check_options(const OnnxModel& model) const {
  for (const std::string& name : std::views::keys(options_.dims)) {
    if (axes_.contains(name)) continue;
    fail(ErrorKind::kInvalidArgument, "no input has an axis named {}; the names are {}", quote(name),
         quote_list(std::ranges::to<std::vector>(std::views::keys(axes_))));
  }
  // Another run's plan may have other symbols.
  const bool follows_a_run = state_.hints != options_.hints;
  for (const std::string& name : std::views::keys(options_.hints)) {
    if (!follows_a_run && !has_symbol(graph_, name))
      fail(ErrorKind::kInvalidArgument, "it has no symbol {} to take a hint", quote(name));
  }
  const auto require_input = [&](const std::string& name, std::string_view purpose) {
    if (!std::ranges::contains(model.inputs, name, &OnnxValueInfo::name))
      fail(ErrorKind::kInvalidArgument, "it has no input {} {}", quote(name), purpose);
  };
  for (const std::string& name : options_.kept_inputs) require_input(name, "to keep");
  for (const std::string& name : std::views::keys(options_.shapes)) require_input(name, "to give a shape");
}

}  // namespace tilefuse::frontend
