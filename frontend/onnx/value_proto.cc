#include "frontend/onnx/value_proto.h"

#include <onnx/onnx_pb.h>
// After that one, which defines the macros that it needs.
#include <onnx/onnx-data.pb.h>

#include "frontend/onnx/tensor_proto.h"
#include "support/error.h"
#include "support/files.h"
#include "support/text.h"

namespace tilefuse::frontend {
namespace {

ir::Tensor numbered(const onnx::TensorProto& strings, const StringNumbering& number_of) {
  std::vector<int64_t> ids;
  for (const std::string& text : strings.string_data()) ids.push_back(number_of(text));
  const ir::Extents shape(std::ranges::to<std::vector>(strings.dims()));
  return ir::Tensor::from_bytes(ElementType::kInt64, shape, ir::Tensor::of_integers(ids).dense_bytes());
}

}  // namespace

std::optional<std::vector<ir::Tensor>> read_value_file(const std::filesystem::path& path,
                                                       const ValueInfo& value,
                                                       const StringNumbering& number_of) {
  const SharedBytes file = read_file(path);
  return with_context(quote(path.string()), [&]() -> std::optional<std::vector<ir::Tensor>> {
    // It has room for all three kinds.
    const auto whole = std::make_shared<onnx::OptionalProto>();
    const bool is_tensor = value.kind == ValueInfo::Kind::kTensor;
    const bool is_sound = value.is_optional ? whole->ParseFromString(file.text())
                          : is_tensor       ? whole->mutable_tensor_value()->ParseFromString(file.text())
                                            : whole->mutable_sequence_value()->ParseFromString(file.text());
    if (!is_sound || (whole->has_tensor_value() && !whole->tensor_value().has_data_type()))
      fail(ErrorKind::kInvalidArgument, "it is not an ONNX {}", is_tensor ? "tensor" : "sequence");
    if (!whole->has_tensor_value() && !whole->has_sequence_value()) return std::nullopt;

    ExternalData external = ExternalData::beside(path);
    std::vector<ir::Tensor> tensors;
    const auto add = [&](const onnx::TensorProto& tensor) {
      if (value.is_text && tensor.data_type() != onnx::TensorProto::STRING)
        fail(ErrorKind::kInvalidArgument, "it holds numbers, but the model takes strings");
      tensors.push_back(value.is_text ? numbered(tensor, number_of)
                                      : decode_tensor({whole, &tensor}, external));
    };
    if (whole->has_tensor_value()) add(whole->tensor_value());
    std::ranges::for_each(whole->sequence_value().tensor_values(), add);
    return tensors;
  });
}

}  // namespace tilefuse::frontend
