#include "frontend/onnx/model.h"

#include <onnx/defs/parser.h>
#include <onnx/onnx_pb.h>
#include <pthread.h>

#include <array>
#include <limits>
#include <mutex>
#include <ranges>
#include <set>

#include "frontend/onnx/other_formats.h"
#include "frontend/onnx/tensor_proto.h"
#include "frontend/string_table.h"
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

// The other spellings of "unknown" must not tie two axes together.
Dim dim_of(const onnx::TensorShapeProto::Dimension& axis) {
  if (axis.has_dim_value()) return axis.dim_value() >= 0 ? Dim(axis.dim_value()) : Dim();
  return std::ranges::contains(std::array{"", "?", "None", "-1"}, axis.dim_param()) ? Dim()
                                                                                    : Dim(axis.dim_param());
}

OnnxValueInfo declaration(const std::string& name, const onnx::TypeProto& type) {
  OnnxValueInfo result{.name = name, .is_optional = type.has_optional_type()};
  const onnx::TypeProto& content = result.is_optional ? type.optional_type().elem_type() : type;
  const onnx::TypeProto& item = content.has_sequence_type() ? content.sequence_type().elem_type() : content;
  if (!item.has_tensor_type()) return result;
  const onnx::TypeProto::Tensor& tensor = item.tensor_type();
  result.kind = content.has_sequence_type() ? ValueInfo::Kind::kSequence : ValueInfo::Kind::kTensor;
  result.is_text = tensor.elem_type() == onnx::TensorProto::STRING;
  result.element_type = tensor.elem_type();
  if (tensor.has_shape())
    result.shape = std::ranges::to<std::vector>(tensor.shape().dim() | std::views::transform(dim_of));
  return result;
}

OnnxValueInfo declaration(const onnx::ValueInfoProto& value) {
  return declaration(value.name(), value.type());
}

class Converter {
 public:
  Converter(std::shared_ptr<const onnx::ModelProto> proto, const ExternalData& external)
      : proto_(std::move(proto)), external_(std::make_shared<ExternalData>(external)) {}

  OnnxModel model() {
    const onnx::GraphProto& graph = proto_->graph();
    OnnxModel model{.info = info(), .body = body(graph, proto_->opset_import())};
    for (const onnx::ValueInfoProto& value : graph.input()) model.inputs.push_back(declaration(value));
    for (const onnx::ValueInfoProto& value : graph.output()) model.outputs.push_back(declaration(value));
    for (const onnx::FunctionProto& source : proto_->functions()) {
      OnnxFunction function{std::ranges::to<std::vector>(source.input()),
                            attributes(source.attribute_proto()), body(source.node(), source.opset_import())};
      function.body.outputs = std::ranges::to<std::vector>(source.output());
      model.functions[{normal_domain(source.domain()), source.name(), source.overload()}] =
          std::move(function);
    }
    model.strings = strings_.strings();
    return model;
  }

 private:
  template <class T>
  using Repeated = google::protobuf::RepeatedPtrField<T>;

  ModelInfo info() const {
    const onnx::GraphProto& graph = proto_->graph();
    ModelInfo result{proto_->producer_name(), graph.name(), proto_->domain(), proto_->doc_string(),
                     graph.doc_string()};
    if (proto_->has_model_version()) result.version = proto_->model_version();
    for (const auto& entry : proto_->metadata_props()) result.metadata[entry.key()] = entry.value();
    return result;
  }

  std::string noted(const std::string& text) {
    strings_.intern(text);
    return text;
  }

  std::vector<std::string> noted(const Repeated<std::string>& texts) {
    for (const std::string& text : texts) strings_.intern(text);
    return std::ranges::to<std::vector>(texts);
  }

  template <class Variant>
  Variant numbers_or_strings(const onnx::TensorProto& source) {
    if (source.data_type() != onnx::TensorProto::STRING) return tensor(source);
    return StringTensor{std::ranges::to<std::vector>(source.dims()), noted(source.string_data())};
  }

  StoredTensor tensor(const onnx::TensorProto& source) const {
    return [proto = std::shared_ptr<const onnx::TensorProto>(proto_, &source), external = external_] {
      return decode_tensor(proto, *external);
    };
  }

  OnnxAttribute attribute(const onnx::AttributeProto& source) {
    if (!source.ref_attr_name().empty()) return AttributeReference{source.ref_attr_name()};
    switch (source.type()) {
      case onnx::AttributeProto::INT: return source.i();
      case onnx::AttributeProto::FLOAT: return source.f();
      case onnx::AttributeProto::STRING: return noted(source.s());
      case onnx::AttributeProto::INTS: return std::ranges::to<std::vector>(source.ints());
      case onnx::AttributeProto::FLOATS: return std::ranges::to<std::vector>(source.floats());
      case onnx::AttributeProto::TENSOR: return numbers_or_strings<OnnxAttribute>(source.t());
      case onnx::AttributeProto::TYPE_PROTO: return declaration("", source.tp());
      case onnx::AttributeProto::STRINGS: return noted(source.strings());
      case onnx::AttributeProto::GRAPH: return std::make_shared<const OnnxGraph>(nested(source.g()));
      default: return std::monostate();
    }
  }

  OnnxAttributes attributes(const Repeated<onnx::AttributeProto>& sources) {
    OnnxAttributes result;
    for (const onnx::AttributeProto& source : sources) result[source.name()] = attribute(source);
    return result;
  }

  OnnxBody body(const Repeated<onnx::NodeProto>& nodes, const Repeated<onnx::OperatorSetIdProto>& opsets) {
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
      added.reads = added.inputs;
      for (const OnnxAttribute& value : std::views::values(added.attributes)) {
        if (const auto* graph = std::get_if<std::shared_ptr<const OnnxGraph>>(&value))
          added.reads.insert(added.reads.end(), (*graph)->captures.begin(), (*graph)->captures.end());
      }
    }
    return result;
  }

  OnnxBody body(const onnx::GraphProto& graph, const Repeated<onnx::OperatorSetIdProto>& opsets) {
    if (graph.sparse_initializer_size() > 0)
      fail(ErrorKind::kUnsupported, "sparse initializers are not supported");
    OnnxBody result = body(graph.node(), opsets);
    for (const onnx::ValueInfoProto& value : graph.output()) result.outputs.push_back(value.name());
    for (const onnx::TensorProto& weight : graph.initializer())
      result.initializers[weight.name()] =
          numbers_or_strings<std::variant<StoredTensor, StringTensor>>(weight);
    return result;
  }

  OnnxGraph nested(const onnx::GraphProto& graph) {
    OnnxGraph result{.body = body(graph, {})};
    for (const onnx::ValueInfoProto& value : graph.input()) {
      if (!result.body.initializers.contains(value.name())) result.inputs.push_back(declaration(value));
    }
    for (const onnx::ValueInfoProto& value : graph.output()) result.outputs.push_back(declaration(value));
    std::set<std::string> known{""};
    for (const OnnxValueInfo& input : result.inputs) known.insert(input.name);
    for (const std::string& name : std::views::keys(result.body.initializers)) known.insert(name);
    for (const OnnxNode& node : result.body.nodes) known.insert(node.outputs.begin(), node.outputs.end());
    const auto capture = [&](const std::string& name) {
      if (known.insert(name).second) result.captures.push_back(name);
    };
    for (const OnnxNode& node : result.body.nodes) std::ranges::for_each(node.reads, capture);
    std::ranges::for_each(result.body.outputs, capture);
    return result;
  }

  std::shared_ptr<const onnx::ModelProto> proto_;
  std::shared_ptr<ExternalData> external_;
  StringTable strings_;
};

}  // namespace

OnnxModel read_model(const ModelSource& source) {
  const std::string_view content = source.content.text();
  if (content.empty()) fail(ErrorKind::kInvalidModel, "it is empty");
  refuse_other_formats(content);
  // Freed one by one, its many small messages would leave holes that scatter the graph over the heap.
  const auto arena = std::make_shared<google::protobuf::Arena>();
  const std::shared_ptr<onnx::ModelProto> proto(
      arena, google::protobuf::Arena::Create<onnx::ModelProto>(arena.get()));
  (source.is_text ? parse_text : parse_binary)(content, *proto);
  return Converter(proto, source.external).model();
}

}  // namespace tilefuse::frontend
