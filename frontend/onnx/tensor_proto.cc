#include "frontend/onnx/tensor_proto.h"

#include <onnx/onnx_pb.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "support/atomic_file.h"
#include "support/error.h"
#include "support/files.h"
#include "support/text.h"

namespace tilefuse::frontend {
namespace {

constexpr size_t kMaxMessageBytes = std::numeric_limits<int>::max();
constexpr int64_t kFloat6E2m3 = 27;
constexpr int64_t kFloat6E3m2 = 28;

uint64_t parse_count(const onnx::StringStringEntryProto& entry) {
  const std::optional<uint64_t> count = to_number<uint64_t>(entry.value());
  if (!count)
    fail(ErrorKind::kInvalidModel, "its data's {} is {}, not a number", entry.key(), quote(entry.value()));
  return *count;
}

SharedBytes read_external(const onnx::TensorProto& proto, uint64_t expected_bytes, ExternalData& external) {
  std::string location;
  uint64_t offset = 0;
  uint64_t length = expected_bytes;
  for (const onnx::StringStringEntryProto& entry : proto.external_data()) {
    if (entry.key() == "location") location = entry.value();
    if (entry.key() == "offset") offset = parse_count(entry);
    if (entry.key() == "length") length = parse_count(entry);
  }
  if (location.empty()) fail(ErrorKind::kInvalidModel, "its data is external, but has no location");
  return external.read(location, offset, length);
}

// ONNX keeps narrow types in wider fields: floats as their bits, and the smallest types a byte at a time.
template <class Field>
ir::Tensor from_field(ElementType type, const ir::Extents& shape, ElementType field_type,
                      const Field& field) {
  const bool is_raw = ir::is_sub_byte(type) || (is_float(type) && bits_of(type) <= 16);
  const ElementType stored = !is_raw               ? type
                             : bits_of(type) == 16 ? ElementType::kUint16
                                                   : ElementType::kUint8;
  const int64_t count = ir::byte_count(type, shape) / ir::bytes_of(stored);
  if (field.size() != count) {
    fail(ErrorKind::kInvalidModel, "it holds {} elements, but its shape {} takes {}", field.size(),
         format_list(shape), count);
  }
  ir::Tensor tensor = ir::Tensor::allocate(type, shape);
  ir::copy_elements(ir::TensorView::dense(field_type, {count}, field.data()),
                    ir::TensorView::dense(stored, {count}, tensor.data));
  return tensor;
}

// The row-major positions in `shape` of a sparse tensor's values. Each index is such a position already, or a
// row of coordinates.
std::vector<int64_t> positions_of(const ir::Tensor& indices, int64_t count, const ir::Extents& shape) {
  const ir::Extents axes = indices.rank() == 1 ? ir::Extents{shape.product()} : shape;
  const ir::Extents as_rows{count, std::ssize(axes)};
  if (!is_integer(indices.type) || (indices.shape != ir::Extents{count} && indices.shape != as_rows)) {
    fail(ErrorKind::kInvalidModel, "its indices are {}{}, which cannot place {} values in {}", indices.type,
         format_list(indices.shape), count, format_list(shape));
  }
  const auto rows = ir::TensorView::dense(indices.type, as_rows, indices.data);
  std::vector<int64_t> positions(count);
  ir::for_each_index(as_rows, [&](const ir::Extents& place) {
    const ir::Integer index = rows.get(place).as_integer();
    const int64_t size = axes[place[1]];
    if (index < 0 || index >= size)
      fail(ErrorKind::kInvalidModel, "its index {} is out of range for a size of {}", index, size);
    positions[place[0]] = positions[place[0]] * size + static_cast<int64_t>(index);
  });
  std::vector<int64_t> sorted = positions;
  std::ranges::sort(sorted);
  if (const auto twice = std::ranges::adjacent_find(sorted); twice != sorted.end())
    fail(ErrorKind::kInvalidModel, "it has two values for element {}", *twice);
  return positions;
}

}  // namespace

ElementType element_type_from_onnx(int64_t number) {
  if (const std::optional<ElementType> type = ir::element_type_numbered(number)) return *type;
  // These are newer than the ONNX that tilefuse is built with.
  if (number == kFloat6E2m3 || number == kFloat6E3m2)
    fail(ErrorKind::kUnsupported, "floats of 6 bits are not supported");
  if (number <= 0 || number > onnx::TensorProto::DataType_MAX) {
    fail(ErrorKind::kInvalidModel, "{} is not one of ONNX's element types", number);
  }
  fail(ErrorKind::kUnsupported, "the element type {} is not supported",
       onnx::TensorProto::DataType_Name(static_cast<int>(number)));
}

ir::Tensor decode_tensor(const std::shared_ptr<const onnx::TensorProto>& proto, ExternalData& external) {
  const ElementType type = element_type_from_onnx(proto->data_type());
  const ir::Extents shape(std::span(proto->dims().data(), proto->dims().size()));
  const int64_t bytes = ir::byte_count(type, shape);
  if (proto->data_location() == onnx::TensorProto::EXTERNAL) {
    return ir::Tensor::from_bytes(type, shape, read_external(*proto, bytes, external));
  }
  if (proto->has_raw_data()) {
    return ir::Tensor::from_bytes(type, shape, {proto, std::as_bytes(std::span(proto->raw_data()))});
  }
  switch (type) {
    using enum ElementType;
    case kFloat32: return from_field(type, shape, kFloat32, proto->float_data());
    case kFloat64: return from_field(type, shape, kFloat64, proto->double_data());
    case kInt64: return from_field(type, shape, kInt64, proto->int64_data());
    case kUint32:
    case kUint64: return from_field(type, shape, kUint64, proto->uint64_data());
    default: return from_field(type, shape, kInt32, proto->int32_data());
  }
}

ir::Tensor decode_tensor(const std::shared_ptr<const onnx::SparseTensorProto>& proto,
                         ExternalData& external) {
  const auto part = [&](const onnx::TensorProto& member) {
    return decode_tensor(std::shared_ptr<const onnx::TensorProto>(proto, &member), external);
  };
  const ir::Tensor values = part(proto->values());
  if (values.rank() != 1)
    fail(ErrorKind::kInvalidModel, "its values have the shape {}, not one axis", format_list(values.shape));
  const ir::Extents shape(std::span(proto->dims().data(), proto->dims().size()));
  const int64_t bytes = ir::byte_count(values.type, shape);
  // A few bytes of a file could otherwise claim all memory.
  if (std::cmp_greater(bytes, kMaxMessageBytes)) {
    fail(ErrorKind::kUnsupported, "a sparse {}{} would take over 2 GB when dense", values.type,
         format_list(shape));
  }
  const std::vector<int64_t> positions = values.count() == 0
                                             ? std::vector<int64_t>()
                                             : positions_of(part(proto->indices()), values.count(), shape);

  ir::Tensor tensor = ir::Tensor::allocate(values.type, shape);
  std::fill_n(tensor.data, bytes, std::byte{0});
  const auto elements = ir::TensorView::dense(tensor.type, {tensor.count()}, tensor.data);
  for (int64_t i = 0; i < values.count(); ++i) ir::Row(values, {i}).copy_to({elements, {positions[i]}}, 1);
  return tensor;
}

ir::Tensor read_tensor_file(const std::filesystem::path& path) {
  const SharedBytes file = read_file(path);
  return with_context(quote(path.string()), [&] {
    const auto proto = std::make_shared<onnx::TensorProto>();
    if (file.bytes.size() > kMaxMessageBytes || !proto->ParseFromString(file.text()) ||
        !proto->has_data_type()) {
      fail(ErrorKind::kInvalidArgument, "it is not an ONNX tensor");
    }
    ExternalData external = ExternalData::beside(path);
    return decode_tensor(proto, external);
  });
}

void write_tensor_file(const std::filesystem::path& path, const std::string& name, const ir::Tensor& tensor) {
  onnx::TensorProto proto;
  proto.set_name(name);
  proto.set_data_type(static_cast<int>(tensor.type));
  for (const int64_t size : tensor.shape) proto.add_dims(size);
  proto.set_raw_data(tensor.dense_bytes().text());
  if (proto.ByteSizeLong() > kMaxMessageBytes) {
    fail(ErrorKind::kInvalidArgument, "cannot write {}: a .pb file holds at most 2 GB", quote(path.string()));
  }
  AtomicFile file(path);
  file.write(proto.SerializeAsString());
  file.commit();
}

}  // namespace tilefuse::frontend
