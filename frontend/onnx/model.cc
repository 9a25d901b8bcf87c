#include "frontend/onnx/model.h"

#include <onnx/defs/parser.h>
#include <onnx/onnx_pb.h>
#include <pthread.h>

#include <array>
#include <limits>
#include <mutex>
#include <ranges>
#include <set>

#include "frontend/onnx/tensor_proto.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::frontend {
namespace {

// ONNX's parser recurses without a limit. Brackets in strings and comments count too, which is harmless.
void check_nesting(std::string_view text) {
  constexpr int kMaxDepth = 256;
  std::array<int, 3> depths{};
  for (const char letter : text) {
    if (const size_t kind = std::string_view("([{").find(letter);
        kind != text.npos && ++depths[kind] > kMaxDepth)
      fail(ErrorKind::kUnsupported, "its brackets nest over {} deep", kMaxDepth);
    if (const size_t kind = std::string_view(")]}").find(letter); kind != text.npos)
      depths[kind] = std::max(depths[kind] - 1, 0);
  }
}

// ONNX's parser builds static tables on first use, and a child that was forked meanwhile would wait for them
// for ever. So a fork waits for the parser.
std::mutex parser_mutex;
[[gnu::constructor]] void make_forks_wait_for_parser() {
  const auto unlock = [] { parser_mutex.unlock(); };
  pthread_atfork([] { parser_mutex.lock(); }, unlock, unlock);
}

void parse_text(std::string_view text, onnx::ModelProto& model) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  const std::string source(text.substr(text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0));
  check_nesting(source);
  std::string complaint;
  try {
    const std::scoped_lock lock(parser_mutex);
    complaint = onnx::OnnxParser::Parse(model, source.c_str()).ErrorMessage();
  } catch (const std::logic_error& error) {  // The parser lets std::stoll and its kin throw.
    complaint = fmt::format("a number is malformed or out of range ({})", error.what());
  }
  if (!complaint.empty())
    fail(ErrorKind::kInvalidModel, "it is not valid ONNX text: {}", printable(complaint));
}

void parse_binary(std::string_view bytes, onnx::ModelProto& model) {
  if (bytes.size() > std::numeric_limits<int>::max()) {
    fail(ErrorKind::kInvalidModel,
         "it is over 2 GB, which no ONNX file can be; save its weights as external data");
  }
  if (!model.ParseFromString(bytes) || !model.has_graph()) {
    fail(ErrorKind::kInvalidModel, "it is not an ONNX model, or is damaged, cut short, or nested too deep");
  }
}

std::string normal_domain(const std::string& domain) { return domain == "ai.onnx" ? "" : domain; }

class Converter {
 public:
  Converter(std::shared_ptr<const onnx::ModelProto> proto, const ExternalData& external)
      : proto_(std::move(proto)), external_(std::make_shared<ExternalData>(external)) {}

  OnnxModel model() const {
    const onnx::GraphProto& graph = proto_->graph();
    OnnxModel model{.body = body(graph, proto_->opset_import())};
    for (const onnx::ValueInfoProto& value : graph.input()) model.inputs.push_back(input(value));
    for (const onnx::FunctionProto& source : proto_->functions()) {
      OnnxFunction function{std::ranges::to<std::vector>(source.input()),
                            attributes(source.attribute_proto()), body(source.node(), source.opset_import())};
      function.body.outputs = std::ranges::to<std::vector>(source.output());
      model.functions[{normal_domain(source.domain()), source.name(), source.overload()}] =
          std::move(function);
    }
    return model;
  }

 private:
  template <class T>
  using Repeated = google::protobuf::RepeatedPtrField<T>;

  template <class DenseOrSparse>
  StoredTensor tensor(const DenseOrSparse& source) const {
    return [proto = std::shared_ptr<const DenseOrSparse>(proto_, &source), external = external_] {
      return decode_tensor(proto, *external);
    };
  }

  OnnxAttribute attribute(const onnx::AttributeProto& source) const {
    if (!source.ref_attr_name().empty()) return AttributeReference{source.ref_attr_name()};
    switch (source.type()) {
      case onnx::AttributeProto::INT: return source.i();
      case onnx::AttributeProto::FLOAT: return source.f();
      case onnx::AttributeProto::STRING: return source.s();
      case onnx::AttributeProto::INTS: return std::ranges::to<std::vector>(source.ints());
      case onnx::AttributeProto::FLOATS: return std::ranges::to<std::vector>(source.floats());
      case onnx::AttributeProto::TENSOR: return tensor(source.t());
      case onnx::AttributeProto::SPARSE_TENSOR: return tensor(source.sparse_tensor());
      case onnx::AttributeProto::STRINGS: return std::ranges::to<std::vector>(source.strings());
      case onnx::AttributeProto::GRAPH: return std::make_shared<const OnnxGraph>(nested(source.g()));
      default: return std::monostate();
    }
  }

  OnnxAttributes attributes(const Repeated<onnx::AttributeProto>& sources) const {
    OnnxAttributes result;
    for (const onnx::AttributeProto& source : sources) result[source.name()] = attribute(source);
    return result;
  }

  OnnxBody body(const Repeated<onnx::NodeProto>& nodes,
                const Repeated<onnx::OperatorSetIdProto>& opsets) const {
    OnnxBody result;
    for (const onnx::OperatorSetIdProto& opset : opsets) {
      if (normal_domain(opset.domain()).empty()) result.opset = opset.version();
    }
    for (const onnx::NodeProto& node : nodes) {
      const bool named = !node.name().empty() || node.output().empty();
      result.nodes.push_back({named ? node.name() : fmt::format("{}:{}", node.op_type(), node.output(0)),
                              {normal_domain(node.domain()), node.op_type(), node.overload()},
                              std::ranges::to<std::vector>(node.input()),
                              std::ranges::to<std::vector>(node.output()),
                              attributes(node.attribute())});
      OnnxNode& added = result.nodes.back();
      // Decoding makes it dense, and so a value like any other.
      if (added.op == OperatorId{"", "Constant"} && added.attributes.contains("sparse_value") &&
          added.attributes.try_emplace("value", added.attributes["sparse_value"]).second)
        added.attributes.erase("sparse_value");
      added.reads = added.inputs;
      for (const OnnxAttribute& value : std::views::values(added.attributes)) {
        if (const auto* graph = std::get_if<std::shared_ptr<const OnnxGraph>>(&value))
          added.reads.insert(added.reads.end(), (*graph)->captures.begin(), (*graph)->captures.end());
      }
    }
    return result;
  }

  OnnxBody body(const onnx::GraphProto& graph, const Repeated<onnx::OperatorSetIdProto>& opsets) const {
    OnnxBody result = body(graph.node(), opsets);
    for (const onnx::ValueInfoProto& value : graph.output()) result.outputs.push_back(value.name());
    for (const onnx::TensorProto& weight : graph.initializer())
      result.initializers[weight.name()] = tensor(weight);
    for (const onnx::SparseTensorProto& weight : graph.sparse_initializer())
      result.initializers[weight.values().name()] = tensor(weight);
    return result;
  }

  OnnxGraph nested(const onnx::GraphProto& graph) const {
    OnnxGraph result{.body = body(graph, {})};
    for (const onnx::ValueInfoProto& value : graph.input()) {
      if (!result.body.initializers.contains(value.name())) result.inputs.push_back(input(value));
    }
    std::set<std::string> known{""};
    for (const OnnxInput& input : result.inputs) known.insert(input.name);
    for (const std::string& name : std::views::keys(result.body.initializers)) known.insert(name);
    for (const OnnxNode& node : result.body.nodes) known.insert(node.outputs.begin(), node.outputs.end());
    const auto capture = [&](const std::string& name) {
      if (known.insert(name).second) result.captures.push_back(name);
    };
    for (const OnnxNode& node : result.body.nodes) std::ranges::for_each(node.reads, capture);
    std::ranges::for_each(result.body.outputs, capture);
    return result;
  }

  static OnnxInput input(const onnx::ValueInfoProto& value) {
    const onnx::TypeProto::Tensor& type = value.type().tensor_type();
    OnnxInput result{value.name(), value.type().has_tensor_type(), type.elem_type()};
    if (!type.has_shape()) return result;
    std::vector<OnnxInput::Axis>& shape = result.shape.emplace();
    for (const onnx::TensorShapeProto::Dimension& axis : type.shape().dim()) {
      OnnxInput::Axis& converted = shape.emplace_back();
      if (axis.has_dim_value()) converted = axis.dim_value();
      if (axis.has_dim_param()) converted = axis.dim_param();
    }
    return result;
  }

  std::shared_ptr<const onnx::ModelProto> proto_;
  std::shared_ptr<ExternalData> external_;
};

}  // namespace

OnnxModel read_model(const ModelSource& source) {
  const std::string_view content = source.content.text();
  if (content.empty()) fail(ErrorKind::kInvalidModel, "it is empty");
  if (content.starts_with("version https://git-lfs"))
    fail(ErrorKind::kInvalidModel, "it is a Git LFS pointer, not the model itself; run `git lfs pull`");
  // Freed one by one, its many small messages would leave holes that scatter the graph over the heap.
  const auto arena = std::make_shared<google::protobuf::Arena>();
  const std::shared_ptr<onnx::ModelProto> proto(
      arena, google::protobuf::Arena::Create<onnx::ModelProto>(arena.get()));
  (source.is_text ? parse_text : parse_binary)(content, *proto);
  return Converter(proto, source.external).model();
}

}  // namespace tilefuse::frontend
