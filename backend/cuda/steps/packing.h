#pragma once

#include <optional>

#include "backend/cuda/encoder.h"
#include "backend/cuda/kernels/products/packed.h"
#include "ir/quantization.h"

namespace tilefuse::cuda {

// A step's operand of the shape [..., K, N], in the forms in which kernels read it.
class Weights {
 public:
  // `positions` are those of its parts among the step's inputs. A stack has the shape [matrices, K, N].
  Weights(Encoder& encoder, const ir::Encoding& encoding, const ir::QuantizedTensor<int64_t>& positions,
          bool is_stack = false);

  int64_t depth() const { return codes_.shape[codes_.rank() - 2]; }
  int64_t columns() const { return codes_.shape.back(); }
  int64_t matrices() const { return is_stack_ ? codes_.shape[0] : 1; }
  bool is_constant() const;

  // The next two forms of a constant are made once, and it is not kept in its first form. Those of any other
  // operand are made by the step, in each run.

  // For products with activations of this type, unless there is no codec for it.
  std::optional<Packed> pack(ElementType activations) const;
  // The values of one matrix as [N, K], with each row padded to a multiple of `alignment` values.
  ir::TensorView transposed_values(ElementType type, int64_t alignment = 1) const;

  // As [..., N, K].
  Coded transposed() const { return transposed(encoder_.commands().memory); }
  ir::QuantizedTensor<ir::TensorView> parts() const { return parts(encoder_.commands().memory); }

 private:
  std::optional<Packed> coded_layout(Packed packed, ElementType activations) const;
  std::optional<Packed> layout_for(ElementType activations) const;
  // Memory that the kernel from `fill(memory, source)` fills. `form` tells it from the operand's other forms.
  std::byte* derive(const std::string& form, int64_t bytes, const auto& fill) const;
  ir::QuantizedTensor<ir::TensorView> parts(std::vector<Memory>& holders) const;
  Coded transposed(std::vector<Memory>& holders) const;

  Encoder& encoder_;
  const ir::Encoding& encoding_;
  ir::QuantizedTensor<int64_t> positions_;
  const ir::TensorView& codes_;
  bool is_stack_;
};

// Quantized weights as dense halves, in scratch memory.
Packed unpack(Encoder& encoder, const Packed& weights, int64_t columns);

// Whether an operand is a plain matrix whose rows start on whole words.
bool has_aligned_rows(const Coded& operand);

// A step's operand of the shape [..., M, K], for products with these weights. `rotates` is ir::MatMul's.
class LeftOperand {
 public:
  LeftOperand(const ir::Encoding& encoding, const ir::QuantizedTensor<ir::TensorView>& parts, bool rotates,
              ElementType type, const Packed& weights);

  // The planes that `split` gives, without their data.
  const Planes& layout() const { return layout_; }
  // With `source_rows`, row i of the planes is row source_rows[i] of the operand.
  Planes split(Encoder& encoder, int64_t rows, const int* source_rows = nullptr) const;
  // The operand itself if it is such a plane already, and otherwise all its rows split.
  Planes planes(Encoder& encoder) const;

 private:
  Coded source_;
  int64_t rows_;
  int64_t depth_;
  bool rotates_;
  Planes layout_;
};

// The values of such an operand, rotated as ir::MatMul's are.
void rotate(Encoder& encoder, const ir::Encoding& encoding, const ir::QuantizedTensor<ir::TensorView>& parts,
            const ir::TensorView& output);

}  // namespace tilefuse::cuda
