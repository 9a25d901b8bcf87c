#pragma once

#include <optional>

#include "backend/cuda/encoder.h"
#include "backend/cuda/kernels/products/packed.h"
#include "ir/quantization.h"

namespace tilefuse::cuda {

// A step's operand of the shape [..., K, N], in the forms in which kernels read it.
class Weights {
 public:
  // `positions` are those of its parts among the step's inputs.
  Weights(Encoder& encoder, const ir::Encoding& encoding, const ir::QuantizedTensor<int64_t>& positions);

  int64_t depth() const { return codes_.shape[codes_.rank() - 2]; }
  int64_t columns() const { return codes_.shape.back(); }
  bool is_one_matrix() const { return codes_.count() == depth() * columns(); }
  bool is_constant() const;

  // For products with activations of this type, unless there is no codec for it. A constant is packed once,
  // and is not kept in its first form. Any other is packed by the step, in each run.
  std::optional<Packed> pack(ElementType activations) const;
  // As [..., N, K].
  Coded transposed() const { return transposed(encoder_.commands().memory); }
  ir::QuantizedTensor<ir::TensorView> parts() const { return parts(encoder_.commands().memory); }

 private:
  std::optional<Packed> layout_for(ElementType activations) const;
  ir::QuantizedTensor<ir::TensorView> parts(std::vector<Memory>& holders) const;
  Coded transposed(std::vector<Memory>& holders) const;

  Encoder& encoder_;
  const ir::Encoding& encoding_;
  ir::QuantizedTensor<int64_t> positions_;
  const ir::TensorView& codes_;
};

// Quantized weights as dense halves, in scratch memory.
Packed unpack(Encoder& encoder, const Packed& weights, int64_t columns);

// Whether an operand is a plain matrix whose rows start on whole words.
bool has_aligned_rows(const Coded& operand);

// The [..., M, K] operand for products with those weights. `rotates` is ir::MatMul's.
Planes split_into_planes(Encoder& encoder, const ir::Encoding& encoding,
                         const ir::QuantizedTensor<ir::TensorView>& parts, bool rotates,
                         ElementType activations, const Packed& weights);

// The values of such an operand, rotated as ir::MatMul's are.
void rotate(Encoder& encoder, const ir::Encoding& encoding, const ir::QuantizedTensor<ir::TensorView>& parts,
            const ir::TensorView& output);

}  // namespace tilefuse::cuda
