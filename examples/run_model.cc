// Compiles models/matmul_leaky_relu.onnxtxt, and runs it on two matrices of ones.
#include <algorithm>
#include <iostream>
#include <vector>

#include "tilefuse/compile.h"
#include "tilefuse/error.h"
#include "tilefuse/session.h"

int main() try {
  const tilefuse::Plan plan = tilefuse::compile("models/matmul_leaky_relu.onnxtxt");
  tilefuse::Session session(plan, {.threads = 2});

  const tilefuse::Tensor ones(tilefuse::ElementType::kFloat32, {256, 256});
  std::ranges::fill(ones.elements<float>(), 1.0F);
  const std::vector<tilefuse::Tensor> outputs = session.run(std::vector{ones, ones});
  std::cout << plan.outputs()[0].name << "[0, 0] = " << outputs[0].elements<float>()[0] << '\n';
} catch (const tilefuse::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
