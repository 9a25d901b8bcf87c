// The ops that the GPU runs.
#pragma once

#include "backend/cuda/encoder.h"
#include "backend/cuda/kernels/movement.h"
#include "ir/quantization.h"

namespace tilefuse::cuda {

struct StepTypes {
  const ir::Op& op;
  std::span<const ir::Type> inputs;
  const ir::Type& output;  // The first.
};

struct StepKind {
  std::string_view op;
  runtime::Affinity affinity;
  // Whether the GPU can run the op on these types. Saved plans rely on it, so a later release may accept
  // more, but never less.
  bool (*takes)(const StepTypes& types);
  // Unless it is a collective, some output is not empty.
  void (*encode)(Encoder& encoder);
  bool Trials::* trial = nullptr;  // Without it, new plans leave the op to the host.
};

// Null for any other op.
const StepKind* kind_of(const ir::Op& op);

void encode_advance_step(Encoder& encoder);
void encode_all_gather(Encoder& encoder);
void encode_all_reduce(Encoder& encoder);
void encode_attention(Encoder& encoder);
void encode_concat(Encoder& encoder);
void encode_conv(Encoder& encoder);
void encode_copy(Encoder& encoder);
void encode_dequantize(Encoder& encoder);
void encode_enumeration(Encoder& encoder);
void encode_gather(Encoder& encoder);
void encode_gather_elements(Encoder& encoder);
void encode_gather_nd(Encoder& encoder);
void encode_linear_attention(Encoder& encoder);
void encode_lookup(Encoder& encoder);
void encode_map(Encoder& encoder);
void encode_matmul(Encoder& encoder);
void encode_normalize(Encoder& encoder);
void encode_paged_attention(Encoder& encoder);
void encode_pool(Encoder& encoder);
void encode_reduce(Encoder& encoder);
void encode_rotary(Encoder& encoder);
void encode_softmax(Encoder& encoder);
void encode_stateful_conv(Encoder& encoder);
void encode_stateful_linear_attention(Encoder& encoder);
void encode_top_positions(Encoder& encoder);

// Parts of steps, on tensors in the GPU's memory.

// Both views have the same type and shape. If the type is smaller than a byte, `to` must fill its buffer.
Move copying(const ir::TensorView& from, const ir::TensorView& to);
void copy(Encoder& encoder, const ir::TensorView& from, const ir::TensorView& to);
// Any program. The inputs broadcast.
void map(Encoder& encoder, const ir::Program& program, std::span<const ir::TensorView> inputs,
         const ir::TensorView& output);
void dequantize(Encoder& encoder, const ir::Encoding& encoding,
                const ir::QuantizedTensor<ir::TensorView>& parts, const ir::TensorView& output);
// The same into scratch memory, unless the operand is plain.
ir::TensorView values_of(Encoder& encoder, const ir::Encoding& encoding,
                         const ir::QuantizedTensor<ir::TensorView>& parts);

}  // namespace tilefuse::cuda
