// An ONNX file as plain structs, which keeps Protocol Buffers' heavy headers out of the importer.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "frontend/onnx/model_source.h"
#include "frontend/onnx_value.h"
#include "tilefuse/model_info.h"

namespace tilefuse::frontend {

// Decodes on demand, so that a weight that nothing reads is never a reason to refuse.
using StoredTensor = std::function<ir::Tensor()>;

struct StringTensor {
  std::vector<int64_t> shape;
  std::vector<std::string> strings;
};

// An attribute in a function's body that takes its value from the call.
struct AttributeReference {
  std::string name;
};

// A declared input, output or type.
struct OnnxValueInfo {
  std::string name;
  std::optional<ValueInfo::Kind> kind =
      std::nullopt;  // Missing for all but tensors and sequences of tensors.
  bool is_optional = false;
  bool is_text = false;
  int64_t element_type = 0;  // As ONNX numbers them.
  std::optional<std::vector<Dim>> shape = std::nullopt;
};

struct OnnxGraph;

// A nested graph as an operator's importer gets it, with the values that it reads from around it.
struct Subgraph {
  OnnxValues captures;
  // Imports it into `graph`, given the values there for its inputs and its captures. Gives its outputs.
  std::function<OnnxValues(ir::Graph& graph, const OnnxValues& inputs, const OnnxValues& captures)> import;
  std::vector<OnnxValueInfo> declared_inputs = {};
  std::vector<OnnxValueInfo> declared_outputs = {};
};

// std::monostate stands for the kinds that no supported operator takes, such as sparse tensors.
using OnnxAttribute =
    std::variant<std::monostate, int64_t, float, std::string, std::vector<int64_t>, std::vector<float>,
                 std::vector<std::string>, StoredTensor, StringTensor, OnnxValueInfo, AttributeReference,
                 std::shared_ptr<const OnnxGraph>, Subgraph>;
using OnnxAttributes = std::map<std::string, OnnxAttribute, std::less<>>;

struct OperatorId {
  std::string domain;  // Empty for ONNX's own.
  std::string type;
  std::string overload;

  friend auto operator<=>(const OperatorId&, const OperatorId&) = default;
};

struct OnnxNode {
  std::string name;  // Never empty: an unnamed node is called after its first output.
  OperatorId op;
  std::vector<std::string> inputs;  // An empty name is an omitted input or output.
  std::vector<std::string> outputs;
  OnnxAttributes attributes;
  std::vector<std::string> reads;  // Its inputs, and what its graphs capture.
};

// What graphs and functions have in common.
struct OnnxBody {
  std::optional<int64_t> opset;  // Of ONNX's own domain.
  std::vector<OnnxNode> nodes;   // In any order.
  std::vector<std::string> outputs;
  std::map<std::string, std::variant<StoredTensor, StringTensor>> initializers;
};

struct OnnxGraph {
  std::vector<OnnxValueInfo> inputs;
  std::vector<OnnxValueInfo> outputs;
  std::vector<std::string> captures;  // The names that it reads, but does not define.
  OnnxBody body;
};

struct OnnxFunction {
  std::vector<std::string> inputs;
  OnnxAttributes defaults;
  OnnxBody body;
};

struct OnnxModel {
  ModelInfo info;  // Only the descriptions and the metadata.
  std::vector<OnnxValueInfo> inputs;
  std::vector<OnnxValueInfo> outputs;
  // All that a string of an input may be compared with, whichever nodes an import goes on to reach.
  std::vector<std::string> strings;
  std::map<OperatorId, OnnxFunction> functions;
  OnnxBody body;
};

OnnxModel read_model(const ModelSource& source);

}  // namespace tilefuse::frontend
