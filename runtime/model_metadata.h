// Translates between a ModelInfo and its message in plan.proto.
#pragma once

#include "runtime/plan.h"
#include "tilefuse/model_info.h"

namespace tilefuse::schema {
class Model;
}

namespace tilefuse::runtime {

void encode_model(const ModelInfo& model, schema::Model& message);
// Throws unless the model's values are made of the signature's tensors. If the message lists none, each
// tensor is a value.
ModelInfo decode_model(const schema::Model& message, const Plan& plan);

}  // namespace tilefuse::runtime
