// These ops are on the GPU only on trial.
#include <fmt/ranges.h>

#include <cmath>
#include <cstdlib>

#include "tests/cuda/gpu.h"

namespace tilefuse::test {
namespace {

using enum ElementType;
using Convolution = OnGpu;
using Pooling = OnGpu;

struct Layer {
  Shape x;
  Shape weights;
  std::string attributes;
};

std::vector<Layer> layers() {
  return {{{2, 8, 9, 7}, {16, 8, 3, 3}, "pads = [1, 1, 1, 1]"},
          {{1, 3, 12, 12}, {8, 3, 7, 7}, "pads = [3, 3, 3, 3], strides = [2, 2]"},
          {{1, 8, 6, 6}, {8, 8, 1, 1}, "strides = [2, 2]"},
          {{1, 6, 7, 8}, {9, 2, 2, 3}, "group = 3, dilations = [2, 1], pads = [0, 2, 1, 0]"},
          {{2, 8, 11}, {8, 1, 4}, "group = 8, pads = [3, 0]"},
          {{1, 2, 4, 5, 3}, {3, 2, 2, 3, 1}, "strides = [1, 2, 1]"}};
}

void expect_each_layer_right(const std::string& nodes_before, const std::string& nodes_after) {
  for (int turn = 0; const auto& [x, weights, attributes] : layers()) {
    const ElementType type = ++turn % 2 == 0 ? kFloat32 : kFloat16;
    const Model model(fmt::format("({}{} x) => (y) <{}, {}> {{ {} c = Conv<{}>(a, w, b) {} }}",
                                  onnx_type(type), x, weight("w", normal(weights, type, 0.2)),
                                  weight("b", normal({weights[0]}, type)), nodes_before, attributes,
                                  nodes_after));
    EXPECT_TRUE(agrees_on_gpu(model, {normal(x, type)}, 2 * tolerance_for(type))) << attributes;
  }
}

TEST_F(Convolution, GoesThroughCudnn) {
  const Trying trying("cudnn");
  expect_each_layer_right("a = Identity(x)", "y = Identity(c)");
  expect_each_layer_right("a = Relu(x)", "y = LeakyRelu(c)");
  EXPECT_TRUE(trying.kernels().contains("cudnn_convolution"));
}

TEST_F(Convolution, NeedsNoLibrary) {
  const Trying trying("cudnn");
  setenv("TILEFUSE_EMULATED_WITHOUT_CUDNN", "1", 1);
  expect_each_layer_right("a = Identity(x)", "y = Relu(c)");
  // No library takes an input without pixels.
  const Model padding(fmt::format("(float[1, 2, n] x) => (y) <{}, {}> {{ y = Conv<pads = [2, 2]>(x, w, b) }}",
                                  weight("w", normal({3, 2, 2})), weight("b", normal({3}))));
  EXPECT_TRUE(agrees_on_gpu(padding, {normal({1, 2, 0})}));
  unsetenv("TILEFUSE_EMULATED_WITHOUT_CUDNN");
  EXPECT_TRUE(trying.kernels().contains("plain_convolution"));
}

TEST_F(Convolution, APlanKeepsItsPlacementWithoutTheTrial) {
  const Model model(fmt::format(
      "(float[n, 8, 6, 6] x) => (y) <float s = {{0.01}}, {}, {}> {{ w = DequantizeLinear(codes, s)  a = "
      "Conv<pads = [1, 1, 1, "
      "1]>(x, w)  r = Relu(a)  b = Conv(r, v)  c = Add(b, r)  p = MaxPool<kernel_shape = [2, 2]>(c)  y = "
      "GlobalAveragePool(p) }}",
      weight("codes", integers({8, 8, 3, 3}, -99, 99, kInt8)), weight("v", normal({8, 8, 1, 1}))));
  const Folder folder;
  {
    const Trying trying("cudnn");
    model.compile(for_gpu()).save(folder / "model.plan");
  }
  const Trying trying("");
  EXPECT_TRUE(std::ranges::contains(steps_on_host(model.compile(for_gpu())), "Conv"));
  const Tensors inputs{normal({2, 8, 6, 6})};
  EXPECT_TRUE(gives(Plan::load(folder / "model.plan"), inputs, model.reference(inputs)));
}

TEST_F(Pooling, EveryKindOfWindow) {
  const Trying trying("cudnn");
  for (const std::string node :
       {"MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>",
        "MaxPool<kernel_shape = [2, 3], dilations = [2, 1], ceil_mode = 1, strides = [3, 2]>",
        "AveragePool<kernel_shape = [3, 2], pads = [2, 1, 0, 1]>",
        "AveragePool<kernel_shape = [3, 3], pads = [1, 0, 1, 1], strides = [2, 3], ceil_mode = 1, "
        "count_include_pad = 1>"}) {
    for (const ElementType type : {kFloat32, kFloat16}) {
      const Model model(fmt::format("({}[2, 3, 8, 7] x) => (y) {{ y = {}(x) }}", onnx_type(type), node));
      EXPECT_TRUE(agrees_on_gpu(model, {with(normal({2, 3, 8, 7}, type), {{9, NAN}, {70, -INFINITY}})},
                                tolerance_for(type)))
          << node;
    }
  }
}

}  // namespace
}  // namespace tilefuse::test
