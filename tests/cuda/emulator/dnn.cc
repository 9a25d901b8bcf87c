// cuDNN by the IR's plain definitions. It refuses what the library's documentation rules out, and has no
// engine for anything if TILEFUSE_EMULATED_WITHOUT_CUDNN is set.
#include "backend/cuda/driver/dnn.h"

#include <algorithm>
#include <cstdlib>

#include "ir/ops/attention.h"
#include "ir/ops/convolution.h"
#include "support/error.h"
#include "tests/cuda/emulator/streams.h"

namespace tilefuse::cuda {
namespace {

using enum ElementType;

void require(bool condition, std::string_view rule) {
  if (!condition) fail(ErrorKind::kDevice, "cuDNN needs {}", rule);
}

void check_tensor(const ir::TensorView& view, ElementType type) {
  require(view.type == type && ir::is_float32_or_half(type), "tensors of one type of float");
  require(view.count() > 0 && std::ranges::min(view.strides) > 0, "positive sizes and strides");
  require(reinterpret_cast<uintptr_t>(view.data) % kDnnAlignment == 0, "aligned tensors");
}

ir::Tensor floats_of(const ir::TensorView& view) { return ir::Tensor{view}.cast(kFloat32); }

// It spoils its workspace, as an engine may.
Dnn::Call call_of(const Dnn::Scratch& scratch, const std::function<void()>& work) {
  constexpr int64_t kWorkspaceBytes = 1000;
  return [work, workspace = scratch(kWorkspaceBytes)] {
    emulator::enqueue([=] {
      std::fill_n(workspace, kWorkspaceBytes, std::byte{0xFF});
      work();
    });
  };
}

void convolve(const DnnConvolution& given) {
  const auto listed = [](const ir::Extents& extents, size_t first = 0) {
    return ir::Axes(extents.begin() + first, extents.end());
  };
  const ir::Conv op{.window = listed(given.weights.shape, 2),
                    .strides = listed(given.strides),
                    .dilations = listed(given.dilations),
                    .pads = ir::shape_of(given.before),
                    .lengths = ir::shape_of(ir::Extents(listed(given.y.shape, 2))),
                    .groups = given.x.shape[1] / given.weights.shape[1]};
  const int64_t filters = given.weights.shape[0];
  const auto matrix =
      ir::TensorView::dense(given.x.type, {filters, given.weights.count() / filters}, given.weights.data);
  op.evaluate({std::array{given.x, matrix.transposed(ir::Axes{1, 0})}, {&given.y, 1}});
}

void attend(const DnnAttention& given) {
  const int64_t members = given.queries.shape[1] / given.keys.shape[1];
  ir::for_each_index(given.queries.shape.first(2), [&](const ir::Extents& head) {
    const ir::Extents shared{head[0], head[1] / members};
    const std::array operands{floats_of(given.queries.at(head)),
                              floats_of(given.keys.at(shared).transposed(ir::Axes{1, 0})),
                              floats_of(given.values.at(shared))};
    ir::Attention{.query_scale = given.scale}.evaluate(
        {std::vector<ir::TensorView>(operands.begin(), operands.end()), std::array{given.output.at(head)}});
  });
}

}  // namespace

class Dnn::Handle {};

Dnn::Dnn() : handle_(std::getenv("TILEFUSE_EMULATED_WITHOUT_CUDNN") ? nullptr : std::make_shared<Handle>()) {}

Dnn::Call Dnn::prepare(const DnnConvolution& convolution, const Stream& /*stream*/, const Scratch& scratch) {
  if (!handle_) return {};
  const auto& [x, weights, y, before, after, strides, dilations] = convolution;
  for (const ir::TensorView& view : {x, weights, y}) {
    check_tensor(view, x.type);
    require(view.rank() == 4 || view.rank() == 5, "two or three spatial axes");
    require(view.transposed(ir::channels_last(view.rank())).is_dense(), "the channels last");
  }
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    const int64_t room =
        before[axis] + x.shape[2 + axis] + after[axis] - (weights.shape[2 + axis] - 1) * dilations[axis] - 1;
    require(room >= 0 && y.shape[2 + axis] == room / strides[axis] + 1,
            "an output of all the windows that fit");
  }
  return call_of(scratch, [convolution] { convolve(convolution); });
}

Dnn::Call Dnn::prepare(const DnnAttention& attention, const Stream& /*stream*/, const Scratch& scratch) {
  if (!handle_) return {};
  const auto& [queries, keys, values, output, scale] = attention;
  for (const ir::TensorView& view : {queries, keys, values, output}) {
    check_tensor(view, queries.type);
    require(view.rank() == 4 && view.type != kFloat32, "four axes of halves");
    require(view.strides[3] == 1 && view.shape[3] % 8 == 0, "dense rows of whole words");
    require(view.shape[0] == queries.shape[0] && queries.shape[1] % view.shape[1] == 0,
            "whole groups of heads");
  }
  return call_of(scratch, [attention] { attend(attention); });
}

}  // namespace tilefuse::cuda
