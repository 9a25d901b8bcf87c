// What the parts of the plugin share about ONNX Runtime, which their comments call the host.
#pragma once

#include <onnxruntime_cxx_api.h>

#include <string>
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

inline void log(const Ort::Logger& logger, const std::string& message) {
  ORT_CXX_LOG_NOEXCEPT(logger, ORT_LOGGING_LEVEL_INFO, ("tilefuse " + message).c_str());
}

// Without those that are omitted.
inline std::vector<Ort::ConstValueInfo> present(std::vector<Ort::ConstValueInfo> values) {
  std::erase(values, nullptr);
  return values;
}

}  // namespace tilefuse::ort
