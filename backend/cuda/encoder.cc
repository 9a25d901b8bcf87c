#include "backend/cuda/encoder.h"

#include <algorithm>

#include "backend/cuda/constants.h"

namespace tilefuse::cuda {

using runtime::Buffer;

Encoder::Encoder(Context& context, const runtime::Plan& plan, const runtime::Step& step,
                 const ir::Evaluation& tensors, const FaultReporter& faults)
    : context_(context),
      plan_(plan),
      step_(step),
      tensors_(tensors),
      faults_(faults),
      stream_(&context.compute) {}

ir::TensorView Encoder::input(size_t operand, std::vector<Memory>& holders) const {
  ir::TensorView view = tensors_.inputs[operand];
  const Buffer buffer = plan_.values[step_.inputs[operand]].buffer;
  if (buffer.kind != Buffer::Kind::kWeight) return view;
  const SharedBytes& weight = plan_.weights[buffer.index].data;
  holders.push_back(upload(context_.gpu, context_.compute, weight));
  view.data = holders.back().get() + (view.data - weight.bytes.data());
  return view;
}

std::vector<ir::TensorView> Encoder::inputs(size_t first, size_t end) {
  std::vector<ir::TensorView> views;
  for (size_t operand = first; operand < end; ++operand) views.push_back(input(operand));
  return views;
}

const SharedBytes* Encoder::constant(size_t operand) const {
  const runtime::Value& value = plan_.values[step_.inputs[operand]];
  const bool is_fixed = value.layout.offset.constant() && ir::symbol_count(value.type.shape) == 0;
  return value.buffer.kind == Buffer::Kind::kWeight && is_fixed ? &plan_.weights[value.buffer.index].data
                                                                : nullptr;
}

std::byte* Encoder::scratch(int64_t bytes) {
  const int64_t offset = commands_.workspace_bytes;
  if (offset == 0) commands_.memory.push_back(context_.workspace);
  commands_.workspace_bytes += round_up(bytes, runtime::kDeviceAlignment);
  return context_.workspace.get() + std::min(offset, context_.workspace_bytes);
}

ir::TensorView Encoder::scratch(ElementType type, const ir::Extents& shape) {
  return ir::TensorView::dense(type, shape, scratch(ir::byte_count(type, shape)));
}

void Encoder::continue_on(const Stream& stream) {
  if (&stream == stream_) return;
  add([event = Event(), from = stream_, &stream] {
    from->record(event);
    stream.wait_for(event);
  });
  stream_ = &stream;
}

}  // namespace tilefuse::cuda
