#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "tilefuse/model_info.h"
#include "tilefuse/tensor.h"

namespace tilefuse::api {

using InputShapes = std::map<std::string, std::vector<Dim>>;

// Gives what inputs would have to declare, to admit these tensors where ONNX does: a rank where they have
// none, and different names for axes that differ in size. An input that will do as it is has no entry. It
// also gives the sizes of the symbols that result.
std::pair<InputShapes, std::map<std::string, int64_t>> admit(std::span<const ValueInfo> inputs,
                                                             std::span<const Tensor> tensors);

}  // namespace tilefuse::api
