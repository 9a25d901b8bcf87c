// What the parts of the plugin share about ONNX Runtime, which their comments call the host.
#pragma once

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "tilefuse/error.h"

namespace tilefuse::ort {

inline constexpr const char* kProviderName = "TilefuseExecutionProvider";

using Nodes = std::vector<Ort::ConstNode>;

// No exception may reach the host.
OrtStatus* status_of(const auto& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const Error& error) {
    const bool is_callers = error.kind() == ErrorKind::kInvalidArgument;
    return Ort::GetApi().CreateStatus(is_callers ? ORT_INVALID_ARGUMENT : ORT_EP_FAIL, error.what());
  } catch (const std::exception& error) {
    return Ort::GetApi().CreateStatus(ORT_EP_FAIL, error.what());
  } catch (...) {
    return Ort::GetApi().CreateStatus(ORT_EP_FAIL, "an unknown exception");
  }
}

inline void log(const Ort::Logger& logger, const std::string& message,
                OrtLoggingLevel level = ORT_LOGGING_LEVEL_INFO) {
  ORT_CXX_LOG_NOEXCEPT(logger, level, ("tilefuse " + message).c_str());
}

// Without those that are omitted.
inline std::vector<Ort::ConstValueInfo> present(std::vector<Ort::ConstValueInfo> values) {
  std::erase(values, nullptr);
  return values;
}

inline ONNXTensorElementDataType type_of(Ort::ConstValueInfo value) {
  const Ort::ConstTypeInfo type = value.TypeInfo();
  return type && type.GetONNXType() == ONNX_TYPE_TENSOR ? type.GetTensorTypeAndShapeInfo().GetElementType()
                                                        : ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
}

// Of 16 bits or more.
inline bool holds_floats(Ort::ConstValueInfo value) {
  return std::ranges::contains(
      std::array{ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16,
                 ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16, ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE},
      type_of(value));
}

inline bool is_one_of(Ort::ConstNode node, std::initializer_list<std::string_view> types) {
  return std::ranges::contains(types, node.GetOperatorType());
}

}  // namespace tilefuse::ort
