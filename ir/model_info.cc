#include "ir/model_info.h"

#include <fmt/format.h>

#include "ir/paged_inputs.h"

namespace tilefuse::ir {

static_assert(kSequenceIndexWidth == 2 + kMaxRank);

std::vector<Port> ports_of(std::span<const ValueInfo> values) {
  std::vector<Port> ports;
  for (const ValueInfo& value : values) {
    if (value.is_optional) ports.push_back({value.name + ".is_present", {ElementType::kBool}});
    if (value.is_optional || value.kind == ValueInfo::Kind::kSequence) {
      ports.push_back({value.name + ".data", {value.type}});
      ports.push_back({value.name + ".index", {ElementType::kInt64}});
    } else {
      ports.push_back({value.name, {value.type}});
    }
  }
  return ports;
}

std::string symbol_name(std::string_view input, size_t position, const Dim& axis) {
  const auto* name = std::get_if<std::string>(&axis);
  return name ? *name : fmt::format("{}[{}]", input, position);
}

Dim declared(const Size& size, const Signature& signature) {
  if (size.constant()) return size.constant_term();
  const std::optional<int> symbol = size.as_symbol();
  if (!symbol) return {};
  const std::string& name = signature.symbols[*symbol];
  // The symbols that the model does not name are called after an input or a node, and a position in it.
  return name.ends_with(']') ? Dim() : Dim(name);
}

ModelInfo with_ports(ModelInfo model, const Signature& signature) {
  const auto describe = [&](std::span<const Port> ports) {
    std::vector<ValueInfo> values;
    for (const auto& [name, type] : ports) {
      std::vector<Dim> shape;
      for (const Size& size : type.shape) shape.push_back(declared(size, signature));
      values.push_back({.name = name, .type = type.element, .shape = std::move(shape)});
    }
    return values;
  };
  model.inputs = describe(paged::callers_inputs(signature));
  model.outputs = describe(signature.outputs);
  return model;
}

}  // namespace tilefuse::ir
