// Operators that a user has registered.
#include "ir/ops/custom.h"

#include "frontend/operators/registry.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

// The node's value for an attribute, which must be of the same kind as the default.
template <class T>
T read(NodeView& node, const std::string& name, const T& fallback) {
  if constexpr (std::is_same_v<T, double>) {
    return node.has_attribute(name) ? node.attribute<float>(name) : fallback;
  } else if constexpr (std::is_same_v<T, ir::Reals>) {
    const auto given = node.optional_attribute<std::vector<float>>(name);
    return given ? ir::Reals(given->begin(), given->end()) : fallback;
  } else if constexpr (std::is_same_v<T, int64_t> || std::is_same_v<T, std::string> ||
                       std::is_same_v<T, ir::Axes>) {
    return node.optional_attribute<T>(name).value_or(fallback);
  } else {
    fail(ErrorKind::kInternal, "no ONNX attribute is of the kind of {}", name);
  }
}

}  // namespace

OperatorImporter custom_operator(const std::string& name) {
  const ir::CustomDefinition* definition = ir::find_custom(name);
  if (!definition) return nullptr;
  return [name, definition](NodeView& node) {
    ir::Custom op{name, definition->plugin, definition->defaults};
    for (ir::Attribute& argument : op.arguments)
      std::visit([&](auto& value) { value = read(node, argument.name, value); }, argument.value);
    ir::Values inputs;
    for (size_t i = 0; i < node.input_count(); ++i) inputs.push_back(node.input(i));
    return node.add_all(op, inputs);
  };
}

}  // namespace tilefuse::frontend
