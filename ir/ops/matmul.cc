#include "ir/ops/matmul.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "ir/ops/elementwise.h"
#include "ir/ops/indexing.h"
#include "ir/ops/reductions.h"
#include "ir/rounding.h"
#include "support/error.h"

namespace tilefuse::ir {
namespace {

bool suits_integer_products(const Encoding& encoding, const QuantizedTensor<Type>& operand,
                            int64_t depth_block) {
  const ElementType codes = operand.codes.element;
  const bool has_whole_zero =
      !encoding.has_zero_point || (is_integer(codes) && operand.zero_point.element == codes);
  return encoding.has_scale && has_integer_products(codes) && has_whole_zero &&
         depth_block % MatMul::kIntegerStep == 0;
}

// A block of 0 rounds nothing.
Tensor rotated_and_rounded(const Tensor& exact, bool rotates, int64_t block) {
  Tensor rounded = exact.cast(ElementType::kFloat32);
  const int64_t depth = rounded.shape.back();
  for (int64_t row = 0; row < rounded.count(); row += depth) {
    if (rotates) rotate_blocks(reinterpret_cast<float*>(rounded.data) + row, depth, 1, 1.0F / kRotationBlock);
    for (int64_t k = 0; block > 0 && k < depth; k += block) {
      const std::span values(reinterpret_cast<float*>(rounded.data) + row + k, std::min(block, depth - k));
      const float scale = round_to_int8(values);
      for (float& value : values) value *= scale;
    }
  }
  return rounded;
}

// Sums in `Wide`: double for floats, and uint64_t, which wraps, for integers.
template <class Wide>
void multiply_matrices(const TensorView& a, const TensorView& b, const TensorView& product) {
  const ElementType wide_type = std::is_integral_v<Wide> ? ElementType::kUint64 : ElementType::kFloat64;
  std::vector<Wide> left(a.count());
  std::vector<Wide> right(b.count());
  std::vector<Wide> sums(product.count());
  copy_elements(a, TensorView::dense(wide_type, a.shape, left.data()));
  copy_elements(b, TensorView::dense(wide_type, b.shape, right.data()));

  const int64_t depth = b.shape[0];
  const int64_t columns = b.shape[1];
  for (int64_t m = 0; m < a.shape[0]; ++m) {
    for (int64_t k = 0; k < depth; ++k) {
      const Wide factor = left[m * depth + k];
      for (int64_t n = 0; n < columns; ++n) sums[m * columns + n] += factor * right[k * columns + n];
    }
  }
  copy_elements(TensorView::dense(wide_type, product.shape, sums.data()), product);
}

Type picked_type(const Type& stack, const Type& indices) {
  if (stack.rank() != 3 || indices.element != ElementType::kInt64)
    fail(ErrorKind::kInvalidModel, "{} cannot pick matrices from {}", indices, stack);
  Type picked{stack.element, indices.shape};
  picked.shape.insert(picked.shape.end(), stack.shape.begin() + 1, stack.shape.end());
  return picked;
}

Tensor evaluate_indexed_product(const TensorView& a, const TensorView& stack, const TensorView& indices) {
  const Extents batch = broadcast_extents(a.shape.first(a.rank() - 2), indices.shape);
  Extents shape = batch;
  shape.push_back(a.shape[a.rank() - 2]);
  shape.push_back(stack.shape.back());
  Tensor product = Tensor::allocate(a.type, shape);
  if (product.count() == 0) return product;
  for_each_index(batch, [&](const Extents& index) {
    const int64_t matrix = resolve_index(indices.broadcast_to(batch).get(index), stack.shape[0]);
    copy_elements(evaluate_product(broadcast_batch(a, shape).at(index), stack.at({matrix})),
                  product.at(index));
  });
  return product;
}

}  // namespace

Type infer_product(Inference& inference, const Type& a, const Type& b) {
  if (a.element != b.element || a.element == ElementType::kBool || a.rank() < 2 || b.rank() < 2) {
    fail(ErrorKind::kInvalidModel, "{} cannot be multiplied by {}", a, b);
  }
  if (a.shape.back() != b.shape[b.rank() - 2]) {
    inference.require_equal(
        a.shape.back(), b.shape[b.rank() - 2],
        fmt::format("the inner sizes of {} and {} differ", format_shape(a.shape), format_shape(b.shape)));
  }
  Shape shape =
      inference.broadcast({a.shape.begin(), a.shape.end() - 2}, {b.shape.begin(), b.shape.end() - 2});
  shape.push_back(a.shape[a.rank() - 2]);
  shape.push_back(b.shape.back());
  return {a.element, shape};
}

Extents product_extents(const Extents& a, const Extents& b) {
  Extents shape = broadcast_extents(a.first(a.size() - 2), b.first(b.size() - 2));
  shape.push_back(a[a.size() - 2]);
  shape.push_back(b.back());
  return shape;
}

Tensor evaluate_product(const TensorView& a, const TensorView& b) {
  const Extents shape = product_extents(a.shape, b.shape);
  Tensor product = Tensor::allocate(a.type, shape);
  if (product.count() == 0) return product;

  const TensorView left = broadcast_batch(a, shape);
  const TensorView right = broadcast_batch(b, shape);
  const auto multiply = is_float(a.type) ? multiply_matrices<double> : multiply_matrices<uint64_t>;
  for_each_index(shape.first(shape.size() - 2),
                 [&](const Extents& index) { multiply(left.at(index), right.at(index), product.at(index)); });
  return product;
}

TensorView broadcast_batch(const TensorView& operand, const Extents& result) {
  Extents shape = result;
  std::copy(operand.shape.end() - 2, operand.shape.end(), shape.end() - 2);
  return operand.broadcast_to(shape);
}

bool RowPrologue::keeps_type(const Type& x, std::span<const Type> sides) const {
  std::vector<ElementType> elements{x.element};
  for (const Type& side : sides) {
    const auto fits = [](const Size& own, const Size& whole) { return own == 1 || own == whole; };
    if (side.rank() > x.rank() || !std::equal(side.shape.rbegin(), side.shape.rend(), x.shape.rbegin(), fits))
      return false;
    elements.push_back(side.element);
  }
  return x.element == ElementType::kFloat32 && program.infer(elements) == x.element;
}

Tensor RowPrologue::apply(const TensorView& x, std::span<const TensorView> sides) const {
  std::vector<TensorView> inputs{x};
  inputs.insert(inputs.end(), sides.begin(), sides.end());
  Tensor result = Tensor::allocate(x.type, x.shape);
  if (normalizes) {
    Normalize{epsilon, centered, program}.evaluate({inputs, std::array<TensorView, 1>{result}});
  } else {
    program.evaluate(inputs, result);
  }
  return result;
}

bool MatMul::suits_prologue(std::span<const Type> inputs) const {
  return !indexed && inputs[0].element == ElementType::kFloat32 &&
         (rounding_block(inputs) > 0 || rounds_to_bfloat16(inputs));
}

bool MatMul::is_integer_product(std::span<const Type> inputs) const {
  return !rotated && a.rounded == ElementType::kFloat32 && b.rounded == ElementType::kFloat32 &&
         suits_integer_products(a, left(inputs), a.block_from_end(0)) &&
         suits_integer_products(b, right(inputs), b.block_from_end(1));
}

int64_t MatMul::rounding_block(std::span<const Type> inputs) const {
  const bool is_rounded = int8_activations && is_float32_or_half(product_type(inputs[0].element)) &&
                          suits_integer_products(b, right(inputs), b.block_from_end(1)) &&
                          !is_integer_product(inputs);
  const bool is_long = rotated && value_bits_of(inputs[1].element) > 4;
  return is_rounded ? std::gcd(is_long ? kRotatedActivationBlock : kActivationBlock, b.block_from_end(1)) : 0;
}

bool MatMul::rounds_to_bfloat16(std::span<const Type> inputs) const {
  const ElementType product = product_type(inputs[0].element);
  return bfloat16_activations && !rotated && inputs[1].element == ElementType::kBfloat16 &&
         (product == ElementType::kFloat32 || product == ElementType::kBfloat16);
}

bool MatMul::map_axis(AxisMap& map) const {
  const size_t back = map.from_end();
  const auto link_right = [&] {
    return indexed && back > 1 ? map.link_broadcast(operand_count() - 1, back - 2)
                               : map.link_encoded(b, right(map.input_numbers()), back);
  };
  return prologue.empty() && (back == 0 || map.link_encoded(a, left(map.input_numbers()), back)) &&
         (back == 1 || link_right()) && map.link_broadcasts(operand_count());
}

bool MatMul::map_depth(AxisMap& map) const {
  return prologue.empty() && map.link_encoded(a, left(map.input_numbers()), 0) &&
         map.link_encoded(b, right(map.input_numbers()), 1) && map.links()[0] && map.links()[1];
}

Types MatMul::infer(Inference& inference) const {
  if (prologue.side_count < 0 || std::cmp_greater_equal(prologue.side_count, Program::kMaxInputs))
    fail(ErrorKind::kInvalidModel, "its prologue cannot have {} side inputs", prologue.side_count);
  const std::span<const Type> inputs = inference.inputs_at_least(operand_count());
  if (!prologue.empty() && (indexed || !prologue.keeps_type(inputs[0], prologue_sides(inputs))))
    fail(ErrorKind::kInvalidModel, "its prologue does not suit {}", inputs[0]);
  const Type first = a.infer(inference, left(inputs));
  const Type second = b.infer(inference, right(inputs));
  const Type product =
      infer_product(inference, first, indexed ? picked_type(second, indices(inputs)) : second);
  if (rotated && !(b.has_scale && is_float32_or_half(product.element)))
    fail(ErrorKind::kInvalidModel, "it is rotated, but has no quantized weight of floats");
  return {infer_epilogue(inference, epilogue, product, inputs.subspan(operand_count()))};
}

void MatMul::evaluate(const Evaluation& evaluation) const {
  Types types;
  for (const TensorView& input : evaluation.inputs) types.push_back({input.type, shape_of(input.shape)});
  QuantizedTensor<TensorView> rows = left(evaluation.inputs);
  Tensor prepared;
  if (!prologue.empty())
    rows.codes = prepared = prologue.apply(rows.codes, prologue_sides(evaluation.inputs));
  Tensor exact = a.values(rows);
  if (rounds_to_bfloat16(types)) exact = exact.cast(ElementType::kBfloat16).cast(exact.type);
  const int64_t block = rounding_block(types);
  Encoding weights = b;
  const bool is_in_float32 = block > 0 || rotated;
  if (is_in_float32) weights.decoded = ElementType::kFloat32;
  const Tensor first = is_in_float32 ? rotated_and_rounded(exact, rotated, block) : exact;
  const Tensor second = weights.values(right(evaluation.inputs));
  Tensor product = indexed ? evaluate_indexed_product(first, second, indices(evaluation.inputs))
                           : evaluate_product(first, second);
  if (product.type != exact.type) product = product.cast(exact.type);
  evaluate_epilogue(epilogue, product, evaluation.inputs.subspan(operand_count()), evaluation.output());
}

}  // namespace tilefuse::ir
