#include "ort/fused_node.h"

#include <algorithm>
#include <ranges>

#include "ort/submodel.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::ort {
namespace {

Plan compile_partition(Ort::ConstGraph partition, CompileOptions options) {
  const Submodel model(partition, partition.GetNodes());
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

FusedNode::FusedNode(Ort::ConstGraph partition, Ort::ConstNode node, const Options& options)
    : OrtNodeComputeInfo{.ort_version_supported = ORT_API_VERSION},
      plan_(compile_partition(partition, options.compile)),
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

void FusedNode::compute(Ort::KernelContext context) {
  std::vector<Tensor> inputs;
  for (const auto [position, info] : std::views::zip(input_positions_, plan_.inputs())) {
    const Ort::ConstValue input = context.GetInput(position);
    inputs.push_back(Tensor::borrow(info.type, input.GetTensorTypeAndShapeInfo().GetShape(),
                                    const_cast<void*>(input.GetTensorRawData())));
  }

  // A session whose run fails is simply dropped.
  std::list<Session> own;
  if (const std::scoped_lock lock(mutex_); !idle_sessions_.empty())
    own.splice(own.begin(), idle_sessions_, idle_sessions_.begin());
  if (own.empty()) own.emplace_back(plan_, options_);
  own.front().run_allocating(inputs, [&](size_t output, std::span<const int64_t> shape) {
    return context.GetOutput(output_positions_[output], shape.data(), shape.size()).GetTensorMutableRawData();
  });
  const std::scoped_lock lock(mutex_);
  idle_sessions_.splice(idle_sessions_.begin(), own);
}

}  // namespace tilefuse::ort
