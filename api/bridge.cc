#include "api/bridge.h"

#include <algorithm>

#include "backend/cpu/device.h"
#include "runtime/modules.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::api {

const runtime::Device& find_device(std::string_view target) {
  static const cpu::Device cpu_device;
  if (target == cpu_device.name()) return cpu_device;
  if (!std::ranges::contains(kDeviceModules, target))
    fail(ErrorKind::kUnsupported, "there is no target {}", quote(target));
  return runtime::load_device(target, cpu_device);
}

void check_dims(const Dims& dims) {
  for (const auto& [name, size] : dims) {
    if (size < 0) fail(ErrorKind::kInvalidArgument, "the size of {} is negative", quote(name));
  }
}

void check_ranks(int ranks) {
  if (ranks < 1 || ranks > runtime::kMaxShards) {
    fail(ErrorKind::kInvalidArgument, "the number of ranks is {}, but must be from 1 to {}", ranks,
         runtime::kMaxShards);
  }
}

int64_t check_memory(ElementType type, const ir::Extents& shape, const void* data) {
  const int64_t size = ir::byte_count(type, shape);
  if (size > 0 && (!data || reinterpret_cast<uintptr_t>(data) % ir::bytes_of(type) != 0))
    fail(ErrorKind::kInvalidArgument, "a tensor's memory is null, or not aligned for {}", type);
  return size;
}

ir::TensorView view_of(const Tensor& tensor) {
  return ir::TensorView::dense(tensor.type(), ir::Extents(tensor.shape()), tensor.bytes().data());
}

Tensor to_public(const ir::Tensor& tensor) {
  return Tensor::borrow(tensor.type, {tensor.shape.begin(), tensor.shape.end()}, tensor.data, tensor.owner);
}

TensorInfo to_public(const ir::Port& port) {
  TensorInfo info{port.name, port.type.element};
  for (const ir::Size& size : port.type.shape) info.shape.push_back({size.constant(), format_as(size)});
  return info;
}

std::vector<TensorInfo> to_public(std::span<const ir::Port> ports) {
  std::vector<TensorInfo> infos;
  for (const ir::Port& port : ports) infos.push_back(to_public(port));
  return infos;
}

}  // namespace tilefuse::api
