// The operators on optionals. A tensor or a sequence counts as an optional that is present.
#include "frontend/onnx/tensor_proto.h"
#include "frontend/operators/common/sequences.h"
#include "frontend/operators/registry.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

Results make_optional(NodeView& node) {
  const std::optional<OnnxValueInfo> type = node.optional_attribute<OnnxValueInfo>("type");
  if (node.has_input(0)) return as_optional(node, node.value(0));
  if (!type || !type->kind)
    fail(ErrorKind::kInvalidModel, "it has neither an input nor a type that it can hold");
  return Optional{truth(node, false),
                  {element_type_from_onnx(type->element_type)},
                  type->kind == ValueInfo::Kind::kTensor};
}

Results has_element(NodeView& node) {
  return node.has_input(0) ? as_optional(node, node.value(0)).is_present : truth(node, false);
}

Results get_element(NodeView& node) { return content_of(node, as_optional(node, node.value(0))); }

}  // namespace

OperatorTable optional_operators() {
  return {
      {"Optional", make_optional}, {"OptionalGetElement", get_element}, {"OptionalHasElement", has_element}};
}

}  // namespace tilefuse::frontend
