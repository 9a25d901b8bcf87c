#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "tilefuse/model_info.h"
#include "tilefuse/tensor.h"

namespace tilefuse::api {

using InputShapes = std::map<std::string, std::vector<Dim>>;

// What inputs would have to declare, to admit these tensors where ONNX does: a rank where they have none, and
// different names for axes that differ in size. It has no entry for an input that will do as it is.
InputShapes shapes_to_admit(std::span<const ValueInfo> inputs, std::span<const Tensor> tensors);

}  // namespace tilefuse::api
