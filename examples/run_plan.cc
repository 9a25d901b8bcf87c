// Runs a saved plan on ones, with every symbolic size at 1. It needs only the runtime.
#include <algorithm>
#include <iostream>
#include <vector>

#include "tilefuse/error.h"
#include "tilefuse/session.h"

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: run_plan PLAN\n";
    return 2;
  }
  const tilefuse::Plan plan = tilefuse::Plan::load(argv[1]);
  std::vector<tilefuse::Tensor> inputs;
  for (const tilefuse::TensorInfo& input : plan.inputs()) {
    std::vector<int64_t> shape;
    for (const tilefuse::Axis& axis : input.shape) shape.push_back(axis.size.value_or(1));
    const tilefuse::Tensor ones(tilefuse::ElementType::kFloat32, shape);
    std::ranges::fill(ones.elements<float>(), 1.0F);
    inputs.push_back(ones.cast(input.type));
  }
  const tilefuse::Tensor first = tilefuse::Session(plan).run(inputs)[0].cast(tilefuse::ElementType::kFloat32);
  std::cout << plan.outputs()[0].name << " starts with " << first.elements<float>()[0] << '\n';
} catch (const tilefuse::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
