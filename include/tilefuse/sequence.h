// Between the items of a sequence and the two tensors that a plan takes or gives for it. See ValueInfo.
#pragma once

#include <span>
#include <vector>

#include "tilefuse/tensor.h"

namespace tilefuse {

struct PackedSequence {
  Tensor data;
  Tensor index;
};

/// Both copy the elements, which must have whole bytes.
PackedSequence pack_sequence(ElementType type, std::span<const Tensor> items);
std::vector<Tensor> unpack_sequence(const PackedSequence& sequence);

}  // namespace tilefuse
