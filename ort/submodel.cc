#include "ort/submodel.h"

#include <onnx/onnx_pb.h>

#include <algorithm>
#include <set>

#include "support/error.h"
#include "support/text.h"

namespace tilefuse::ort {
namespace {

template <class T>
T one(Ort::ConstOpAttr attribute) {
  T value{};
  Ort::ThrowOnError(attribute.GetValue(value));
  return value;
}

template <class T>
void add_all(Ort::ConstOpAttr attribute, auto& field) {
  std::vector<T> values;
  Ort::ThrowOnError(attribute.GetValueArray(values));
  field.Add(values.begin(), values.end());
}

// Gives its bytes.
std::string_view describe_tensor(Ort::ConstValue value, onnx::TensorProto& tensor) {
  const Ort::TensorTypeAndShapeInfo type = value.GetTensorTypeAndShapeInfo();
  if (type.GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING)
    fail(ErrorKind::kUnsupported, "strings are not supported");
  tensor.set_data_type(type.GetElementType());
  for (const int64_t size : type.GetShape()) tensor.add_dims(size);
  return {static_cast<const char*>(value.GetTensorRawData()), value.GetTensorSizeInBytes()};
}

void set_attribute(Ort::ConstOpAttr source, onnx::AttributeProto& target) {
  using Kind = onnx::AttributeProto;
  target.set_name(source.GetName());
  switch (source.GetType()) {
    case ORT_OP_ATTR_INT: target.set_type(Kind::INT); return target.set_i(one<int64_t>(source));
    case ORT_OP_ATTR_FLOAT: target.set_type(Kind::FLOAT); return target.set_f(one<float>(source));
    case ORT_OP_ATTR_STRING: target.set_type(Kind::STRING); return target.set_s(one<std::string>(source));
    case ORT_OP_ATTR_INTS:
      target.set_type(Kind::INTS);
      return add_all<int64_t>(source, *target.mutable_ints());
    case ORT_OP_ATTR_FLOATS:
      target.set_type(Kind::FLOATS);
      return add_all<float>(source, *target.mutable_floats());
    case ORT_OP_ATTR_STRINGS:
      target.set_type(Kind::STRINGS);
      return add_all<std::string>(source, *target.mutable_strings());
    case ORT_OP_ATTR_TENSOR: {
      Ort::Value value;
      Ort::ThrowOnError(source.GetTensorAttributeAsOrtValue(value));
      target.set_type(Kind::TENSOR);
      return target.mutable_t()->set_raw_data(describe_tensor(value.GetConst(), *target.mutable_t()));
    }
    // The host keeps If, Loop and Scan, and offers their bodies as graphs of their own.
    default: fail(ErrorKind::kUnsupported, "the attribute {} stays with the host", quote(target.name()));
  }
}

void copy_node(Ort::ConstNode source, onnx::NodeProto& node) {
  node.set_name(source.GetName());
  node.set_domain(source.GetDomain());
  node.set_op_type(source.GetOperatorType());
  for (const Ort::ConstOpAttr& attribute : source.GetAttributes())
    set_attribute(attribute, *node.add_attribute());
  for (const Ort::ConstValueInfo& input : source.GetInputs()) node.add_input(input ? input.GetName() : "");
  for (const Ort::ConstValueInfo& output : source.GetOutputs())
    node.add_output(output ? output.GetName() : "");
}

onnx::ModelProto empty_model_like(Ort::ConstGraph graph) {
  onnx::ModelProto model;
  model.set_ir_version(graph.GetOnnxIRVersion());
  for (const auto& [domain, version] : graph.GetOperatorSets()) {
    onnx::OperatorSetIdProto& opset = *model.add_opset_import();
    opset.set_domain(domain);
    opset.set_version(version);
  }
  return model;
}

// Without a shape.
onnx::TypeProto::Tensor& declare(Ort::ConstValueInfo value, onnx::ValueInfoProto& target) {
  target.set_name(value.GetName());
  onnx::TypeProto::Tensor& tensor = *target.mutable_type()->mutable_tensor_type();
  tensor.set_elem_type(value.TypeInfo().GetTensorTypeAndShapeInfo().GetElementType());
  return tensor;
}

class Writer {
 public:
  Writer(onnx::GraphProto& graph, ModelOptions& options, const FirmInputs* firm)
      : graph_(graph), options_(options), firm_(firm) {}

  void write(std::span<const Ort::ConstNode> nodes) {
    for (const Ort::ConstNode& node : nodes) {
      members_.insert(node.GetId());
      for (const Ort::ConstValueInfo& output : present(node.GetOutputs())) defined_.insert(output.GetName());
    }
    for (const Ort::ConstNode& node : nodes) add_node(node);
  }

 private:
  void add_node(Ort::ConstNode source) {
    copy_node(source, *graph_.add_node());
    for (const Ort::ConstValueInfo& input : present(source.GetInputs())) {
      if (defined_.insert(input.GetName()).second)
        input.IsConstantInitializer() ? add_weight(input) : add_input(input);
    }
    for (const Ort::ConstValueInfo& output : present(source.GetOutputs())) {
      if (is_needed_outside(output)) graph_.add_output()->set_name(output.GetName());
    }
  }

  bool is_needed_outside(Ort::ConstValueInfo value) const {
    return value.IsGraphOutput() || std::ranges::any_of(value.GetConsumers(), [&](const auto& use) {
             return !members_.contains(use.node.GetId());
           });
  }

  // Axes lose their names: the host does not hold those of one name to one size.
  void add_input(Ort::ConstValueInfo value) {
    const Ort::ConstTypeInfo type = value.TypeInfo();
    if (!type || type.GetONNXType() != ONNX_TYPE_TENSOR || !type.GetTensorTypeAndShapeInfo().HasShape())
      fail(ErrorKind::kUnsupported, "{} is not a tensor of known rank", quote(value.GetName()));
    onnx::TensorShapeProto& shape = *declare(value, *graph_.add_input()).mutable_shape();
    const bool has_sizes = !firm_ || firm_->contains(value.GetName());
    for (const int64_t size : type.GetTensorTypeAndShapeInfo().GetShape())
      shape.add_dim()->set_dim_value(has_sizes ? size : -1);
  }

  void add_weight(Ort::ConstValueInfo value) {
    Ort::ConstValue content;
    Ort::ThrowOnError(value.GetInitializer(content));
    onnx::TensorProto& weight = *graph_.add_initializer();
    const std::string_view bytes = describe_tensor(content, weight);
    weight.set_name(value.GetName());
    weight.set_data_location(onnx::TensorProto::EXTERNAL);
    onnx::StringStringEntryProto& location = *weight.add_external_data();
    location.set_key("location");
    location.set_value(std::to_string(options_.data_files.size()));
    options_.data_files.emplace(location.value(), Tensor::borrow(ElementType::kUint8, {std::ssize(bytes)},
                                                                 const_cast<char*>(bytes.begin())));
  }

  onnx::GraphProto& graph_;
  ModelOptions& options_;
  const FirmInputs* firm_;
  std::set<size_t> members_;
  std::set<std::string> defined_;
};

}  // namespace

Submodel Submodel::of(Ort::ConstGraph graph, std::span<const Ort::ConstNode> nodes, const FirmInputs* firm) {
  onnx::ModelProto model = empty_model_like(graph);
  Submodel result;
  Writer(*model.mutable_graph(), result.options, firm).write(nodes);
  result.serialized = model.SerializeAsString();
  return result;
}

std::string model_for_host(Ort::ConstGraph partition, Ort::ConstNode node) {
  onnx::ModelProto model = empty_model_like(partition);
  onnx::GraphProto& graph = *model.mutable_graph();
  for (const Ort::ConstNode& member : partition.GetNodes()) copy_node(member, *graph.add_node());
  for (const Ort::ConstValueInfo& input : node.GetInputs()) declare(input, *graph.add_input());
  for (const Ort::ConstValueInfo& output : node.GetOutputs()) declare(output, *graph.add_output());
  return model.SerializeAsString();
}

}  // namespace tilefuse::ort
