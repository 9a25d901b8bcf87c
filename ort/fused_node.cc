#include "ort/fused_node.h"

#include <algorithm>
#include <limits>
#include <ranges>

#include "support/error.h"
#include "support/overlap.h"
#include "support/text.h"

namespace tilefuse::ort {
namespace {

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

// Without the sign, a finite float's bits are below those of infinity, and a NaN's above.
template <class Bits>
bool stays_below(const Tensor& tensor, Bits infinity) {
  constexpr Bits kMagnitude = std::numeric_limits<Bits>::max() >> 1;
  Bits largest = 0;
  for (const Bits bits : tensor.elements<const Bits>()) largest = std::max<Bits>(largest, bits & kMagnitude);
  return largest < infinity;
}

bool is_finite(const Tensor& tensor) {
  switch (tensor.type()) {
    case ElementType::kFloat16: return stays_below<uint16_t>(tensor, 0x7C00);
    case ElementType::kBfloat16: return stays_below<uint16_t>(tensor, 0x7F80);
    case ElementType::kFloat32: return stays_below<uint32_t>(tensor, 0x7F80'0000);
    case ElementType::kFloat64: return stays_below<uint64_t>(tensor, 0x7FF0'0000'0000'0000);
    default: return true;
  }
}

}  // namespace

FusedNode::FusedNode(Ort::ConstGraph partition, Ort::ConstNode node, std::shared_ptr<const Plan> plan,
                     const SessionOptions& options)
    : OrtNodeComputeInfo{.ort_version_supported = ORT_API_VERSION},
      plan_(std::move(plan)),
      options_(options),
      input_positions_(positions_among(node.GetInputs(), plan_->inputs())),
      output_positions_(positions_among(node.GetOutputs(), plan_->outputs())),
      fallback_(partition, node, options_.threads) {
  CreateState = [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state) -> OrtStatus* {
    *state = nullptr;
    return nullptr;
  };
  Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* context) {
    return status_of([&] { static_cast<FusedNode*>(self)->compute(Ort::KernelContext(context)); });
  };
  ReleaseState = [](OrtNodeComputeInfo*, void*) {};
  idle_sessions_.emplace_back(*plan_, options_);
}

// The host's own kernels take memory of any alignment.
std::vector<Tensor> FusedNode::inputs_of(Ort::KernelContext context) const {
  std::vector<Tensor> inputs;
  for (const auto [position, info] : std::views::zip(input_positions_, plan_->inputs())) {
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
std::vector<FusedNode::Result> FusedNode::run(Session& session, Ort::KernelContext context) const {
  const std::vector<Tensor> inputs = inputs_of(context);
  std::vector<Result> results;
  session.run_allocating(inputs, [&](size_t output, std::span<const int64_t> sizes) -> void* {
    const ElementType type = plan_->outputs()[output].type;
    const std::vector shape(sizes.begin(), sizes.end());
    Ort::UnownedValue value = context.GetOutput(output_positions_[output], shape);
    const std::span bytes(static_cast<std::byte*>(value.GetTensorMutableRawData()),
                          value.GetTensorSizeInBytes());
    const bool is_input =
        std::ranges::any_of(inputs, [&](const Tensor& input) { return overlap(input.bytes(), bytes); });
    results.push_back(
        {is_input ? Tensor(type, shape) : Tensor::borrow(type, shape, bytes.data()), bytes.data()});
    return results.back().tensor.bytes().data();
  });
  return results;
}

std::vector<FusedNode::Result> FusedNode::run_on_idle_session(Ort::KernelContext context) {
  // A session whose run fails is simply dropped.
  std::list<Session> own;
  if (const std::scoped_lock lock(mutex_); !idle_sessions_.empty())
    own.splice(own.begin(), idle_sessions_, idle_sessions_.begin());
  if (own.empty()) own.emplace_back(*plan_, options_);
  std::vector<Result> results = run(own.front(), context);
  const std::scoped_lock lock(mutex_);
  idle_sessions_.splice(idle_sessions_.begin(), own);
  return results;
}

bool FusedNode::fall_back(Ort::KernelContext context, std::string_view reason) {
  log(context.GetLogger(), fmt::format("hands a run back: {}", reason));
  return fallback_.run(context);
}

void FusedNode::compute(Ort::KernelContext context) {
  std::vector<Result> results;
  try {
    results = run_on_idle_session(context);
  } catch (const Error& error) {
    if (fall_back(context, error.what())) return;
    throw;
  }
  if (!std::ranges::all_of(results, is_finite, &Result::tensor) &&
      fall_back(context, "a result is not finite"))
    return;
  for (const auto& [tensor, destination] : results) {
    if (tensor.bytes().data() != destination) std::ranges::copy(tensor.bytes(), destination);
  }
}

}  // namespace tilefuse::ort
