// How a model's declared values correspond to the tensors of its graph or plan.
#pragma once

#include <span>
#include <vector>

#include "ir/graph/signature.h"
#include "tilefuse/model_info.h"

namespace tilefuse::ir {

// The names and element types of the values' tensors. Their shapes are left empty.
std::vector<Port> ports_of(std::span<const ValueInfo> values);

// The name of the symbol for an axis of an input: its declared one, or else one such as "x[0]".
std::string symbol_name(std::string_view input, size_t position, const Dim& axis);

// Of a size, what a model could have declared: a constant, or a name that the model gave to an input's axis.
Dim declared(const Size& size, const Signature& signature);

// The model with one plain tensor for each input and output of the signature.
ModelInfo with_ports(ModelInfo model, const Signature& signature);

}  // namespace tilefuse::ir
