#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>

#include "frontend/onnx/external_data.h"
#include "ir/tensor.h"

namespace onnx {
class SparseTensorProto;
class TensorProto;
}  // namespace onnx

namespace tilefuse::frontend {

// Throws kUnsupported, with ONNX's name for the type, if tilefuse lacks it.
ElementType element_type_from_onnx(int64_t number);

// The tensor shares the message's raw bytes, or the mapped file's, where it can.
ir::Tensor decode_tensor(const std::shared_ptr<const onnx::TensorProto>& proto, ExternalData& external);
// Makes it dense.
ir::Tensor decode_tensor(const std::shared_ptr<const onnx::SparseTensorProto>& proto, ExternalData& external);

// ONNX's `.pb` tensor files.
ir::Tensor read_tensor_file(const std::filesystem::path& path);
void write_tensor_file(const std::filesystem::path& path, const std::string& name, const ir::Tensor& tensor);

}  // namespace tilefuse::frontend
