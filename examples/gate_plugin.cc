// A plugin with one operator. example.Gate splits each row into halves a and b, and gives
// a * sigmoid(sharpness * b).
#include <cmath>
#include <stdexcept>

#include "tilefuse/operator.h"

namespace {

std::vector<tilefuse::TensorType> infer(const tilefuse::ShapeCall& call) {
  if (call.inputs.size() != 1 || call.inputs[0].type != tilefuse::ElementType::kFloat32 ||
      call.inputs[0].shape.empty())
    throw std::invalid_argument("it takes one float32 tensor of at least one axis");
  tilefuse::TensorType result = call.inputs[0];
  const tilefuse::Size width = result.shape.back();
  call.require_equal(width / 2 * 2, width, "its rows have no halves");
  result.shape.back() = width / 2;
  return {result};
}

int64_t count_rows(const tilefuse::KernelCall& call) {
  return static_cast<int64_t>(call.outputs[0].element_count()) / call.outputs[0].shape().back();
}

void run_row(const tilefuse::KernelCall& call, int64_t row) {
  const auto sharpness = static_cast<float>(std::get<double>(call.attributes.at("sharpness")));
  const int64_t half = call.outputs[0].shape().back();
  const std::span x = call.inputs[0].elements<const float>().subspan(2 * half * row);
  const std::span y = call.outputs[0].elements<float>().subspan(half * row);
  for (int64_t i = 0; i < half; ++i) y[i] = x[i] / (1 + std::exp(-sharpness * x[half + i]));
}

}  // namespace

TILEFUSE_PLUGIN {
  tilefuse::register_operator({.domain = "example",
                               .type = "Gate",
                               .attributes = {{"sharpness", 1.0}},
                               .infer = infer,
                               .count_tiles = count_rows,
                               .run = run_row});
}
