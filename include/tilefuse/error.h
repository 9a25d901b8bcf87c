#pragma once

#include <stdexcept>
#include <string>

namespace tilefuse {

/// What went wrong, for callers that react to it. Later releases may add kinds.
enum class ErrorKind {
  kInvalidModel,     ///< The model is damaged or breaks ONNX's rules.
  kUnsupported,      ///< The model is valid, but uses something that tilefuse lacks.
  kInvalidPlan,      ///< The plan file is damaged or comes from a newer release.
  kInvalidArgument,  ///< An input tensor or an option is wrong.
  kIo,               ///< A file could not be read or written.
  kOutOfMemory,      ///< A tensor is too large to hold.
  kInternal,         ///< A fault in tilefuse itself.
  kRankFailure,      ///< Another rank has failed or stalled, or the ranks disagree.
  kDevice,           ///< A GPU, its driver or one of its libraries is missing or has failed.
};

/// The one exception that tilefuse throws. Its message names the file, node or input at fault.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  ErrorKind kind() const noexcept { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace tilefuse
