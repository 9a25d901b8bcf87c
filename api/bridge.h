// Between the public types and the inner ones.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "runtime/device.h"
#include "tilefuse/plan.h"

namespace tilefuse {

struct Plan::Impl {
  explicit Impl(runtime::Plan compiled);

  runtime::Plan plan;
  std::vector<TensorInfo> inputs;
  std::vector<TensorInfo> outputs;
};

namespace api {

const runtime::Device& find_device(std::string_view target);

// Throws kInvalidArgument for a negative size.
void check_dims(const Dims& dims);

ir::TensorView view_of(const Tensor& tensor);
// The tensor must be dense.
Tensor to_public(const ir::Tensor& tensor);
TensorInfo to_public(const ir::Port& port);
std::vector<TensorInfo> to_public(std::span<const ir::Port> ports);

}  // namespace api
}  // namespace tilefuse
