#include "ort/fused_node.h"

#include <algorithm>
#include <ranges>

#include "support/error.h"
#include "support/node_patterns.h"
#include "support/overlap.h"
#include "support/text.h"

namespace tilefuse::ort {
namespace {

Plan compile_partition(Ort::ConstGraph partition, CompileOptions options, const FirmInputs& firm) {
  const Nodes nodes = partition.GetNodes();
  std::erase_if(options.quantize.exclude, [&](const std::string& pattern) {
    return std::ranges::none_of(nodes, [&](Ort::ConstNode node) { return names(pattern, node.GetName()); });
  });
  const Submodel model = Submodel::importable(partition, nodes, firm);
  options.model = model.options;
  // The host frees its weights after this, and the plan may keep some as they are.
  for (Tensor& weight : std::views::values(options.model.data_files)) weight = weight.cast(weight.type());
  return compile(model.bytes(), options);
}

std::vector<size_t> positions_among(const std::vector<Ort::ConstValueInfo>& values,
                                    const std::vector<TensorInfo>& wanted) {
  std::vector<size_t> positions;
  for (const TensorInfo& tensor : wanted) {
    const auto found = std::ranges::find(values, tensor.name, &Ort::ConstValueInfo::GetName);
    if (found == values.end()) fail(ErrorKind::kInternal, "the host's node lacks {}", quote(tensor.name));
    positions.push_back(found - values.begin());
  }
  return positions;
}

}  // namespace

FusedNode::FusedNode(Ort::ConstGraph partition, Ort::ConstNode node, const Options& options,
                     const FirmInputs& firm)
    : OrtNodeComputeInfo{.ort_version_supported = ORT_API_VERSION},
      plan_(compile_partition(partition, options.compile, firm)),
      options_(options.session),
      input_positions_(positions_among(node.GetInputs(), plan_.inputs())),
      output_positions_(positions_among(node.GetOutputs(), plan_.outputs())) {
  CreateState = [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state) -> OrtStatus* {
    *state = nullptr;
    return nullptr;
  };
  Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* context) {
    return status_of([&] { static_cast<FusedNode*>(self)->compute(Ort::KernelContext(context)); });
  };
  ReleaseState = [](OrtNodeComputeInfo*, void*) {};
  idle_sessions_.emplace_back(plan_, options_);
}

// The host's own kernels take memory of any alignment.
std::vector<Tensor> FusedNode::inputs_of(Ort::KernelContext context) const {
  std::vector<Tensor> inputs;
  for (const auto [position, info] : std::views::zip(input_positions_, plan_.inputs())) {
    const Ort::ConstValue input = context.GetInput(position);
    std::vector<int64_t> shape = input.GetTensorTypeAndShapeInfo().GetShape();
    void* data = const_cast<void*>(input.GetTensorRawData());
    if (reinterpret_cast<uintptr_t>(data) % std::max(bits_of(info.type) / 8, 1) == 0) {
      inputs.push_back(Tensor::borrow(info.type, std::move(shape), data));
    } else {
      const std::span bytes = inputs.emplace_back(info.type, std::move(shape)).bytes();
      std::copy_n(static_cast<const std::byte*>(data), bytes.size(), bytes.data());
    }
  }
  return inputs;
}

// An application may bind an output to the memory of an input. It is then computed elsewhere first.
void FusedNode::run(Session& session, Ort::KernelContext context) const {
  const std::vector<Tensor> inputs = inputs_of(context);
  std::vector<std::pair<Tensor, void*>> detours;
  session.run_allocating(inputs, [&](size_t output, std::span<const int64_t> shape) -> void* {
    Ort::UnownedValue value = context.GetOutput(output_positions_[output], shape.data(), shape.size());
    const std::span bytes(static_cast<std::byte*>(value.GetTensorMutableRawData()),
                          value.GetTensorSizeInBytes());
    if (std::ranges::none_of(inputs, [&](const Tensor& input) { return overlap(input.bytes(), bytes); }))
      return bytes.data();
    const Tensor elsewhere(plan_.outputs()[output].type, {shape.begin(), shape.end()});
    return detours.emplace_back(elsewhere, bytes.data()).first.bytes().data();
  });
  for (const auto& [result, destination] : detours)
    std::ranges::copy(result.bytes(), static_cast<std::byte*>(destination));
}

void FusedNode::compute(Ort::KernelContext context) {
  // A session whose run fails is simply dropped.
  std::list<Session> own;
  if (const std::scoped_lock lock(mutex_); !idle_sessions_.empty())
    own.splice(own.begin(), idle_sessions_, idle_sessions_.begin());
  if (own.empty()) own.emplace_back(plan_, options_);
  run(own.front(), context);
  const std::scoped_lock lock(mutex_);
  idle_sessions_.splice(idle_sessions_.begin(), own);
}

}  // namespace tilefuse::ort
