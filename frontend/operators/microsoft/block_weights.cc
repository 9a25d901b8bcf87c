// Operators whose weight is quantized in blocks.
#include <algorithm>
#include <array>
#include <numeric>

#include "frontend/operators/microsoft/operators.h"
#include "ir/ops/indexing.h"
#include "ir/ops/views.h"

namespace tilefuse::frontend::microsoft {
namespace {

using ir::Value;
using enum ElementType;
using enum ir::Function;

// ONNX Runtime takes these flattened, or with any shape that starts with the rows.
Value* as_matrix(NodeView& node, Value* value, std::string_view role, int64_t rows, const ir::Size& columns) {
  const std::string complaint =
      fmt::format("the {} is {}, but must be [{}, {}]", role, value->type(), rows, columns);
  node.require_equal(value->type().count(), rows * columns, complaint);
  if (value->rank() > 1 && value->shape()[0] != 1) node.require_equal(value->shape()[0], rows, complaint);
  return node.reshape(value, {rows, columns});
}

// The order of K that sorts `groups`, if they are constant and all but the last then fill a block.
std::optional<ir::Axes> order_by_group(const Value* groups, int64_t block_size, int64_t depth) {
  const ir::Tensor* known = groups->constant();
  if (!known) return std::nullopt;
  const auto group_of = [&](int64_t k) { return known->get({k}).as_integer(); };
  ir::Axes order(depth);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, group_of);
  for (int64_t k = 0; k < depth; ++k) {
    if (group_of(order[k]) != k / block_size) return std::nullopt;
  }
  return order;
}

// GPTQ's g_idx names the block of each k. Gives the length of a block once `x` and `weight` follow it.
int64_t apply_groups(NodeView& node, Value* groups, int64_t block_size, Value*& x,
                     ir::QuantizedTensor<Value*>& weight) {
  const ir::Size depth = weight.codes->shape()[1];
  require_type(groups, "g_idx", {kInt32});
  require_rank(groups, "g_idx", 1);
  node.require_at_most(depth, groups->shape()[0], "its g_idx is shorter than K");
  const std::optional<ir::Axes> order = order_by_group(groups, block_size, depth.constant_term());
  if (!order) {
    groups = node.add(ir::Slice{0, 0, depth}, {groups});
    weight.scale = node.add(ir::Gather{1}, {weight.scale, groups});
    if (weight.zero_point->rank() > 0)
      weight.zero_point = node.add(ir::Gather{1}, {weight.zero_point, groups});
    return 1;
  }
  if (!std::ranges::is_sorted(*order)) {
    const int64_t last_axis = resolve_axis(-1, x->rank());
    node.require_equal(x->shape().back(), depth, "its input's last axis is not K");
    Value* permutation = node.constant(ir::Tensor::of_integers(*order));
    x = node.add(ir::Gather{last_axis}, {x, permutation});
    weight.codes = node.add(ir::Gather{1}, {weight.codes, permutation});
  }
  return block_size;
}

Results matmul_n_bits(NodeView& node) {
  Value* x = node.input(0);
  require_type(x, "input", {kFloat32, kFloat16, kBfloat16});
  const int64_t depth = extent_attribute(node, "K");
  const int64_t columns = extent_attribute(node, "N");
  const int64_t block_size = extent_attribute(node, "block_size");
  const int64_t blocks = ceil_div(depth, block_size);
  const ElementType codes = unsigned_codes(node.integer("bits", 4));
  if (ir::bytes_of(codes, block_size) * 8 != block_size * bits_of(codes)) {
    fail(ErrorKind::kUnsupported, "a block_size of {} does not fill whole bytes", block_size);
  }
  if (node.flag("weight_prepacked"))
    fail(ErrorKind::kUnsupported, "weights that are packed for CUDA are not supported");

  require_type(node.input(1), "weight", {kUint8});
  require_type(node.input(2), "scale", {kFloat32, kFloat16, kBfloat16});
  Value* bytes = as_matrix(node, node.input(1), "weight", columns, bytes_for(blocks * block_size, codes));
  ir::QuantizedTensor<Value*> parts{unpack(node, bytes, codes, depth),
                                    as_matrix(node, node.input(2), "scale", columns, blocks),
                                    middle_code(node, codes)};
  if (Value* given = node.optional_input(3); given && given->element() == kUint8) {
    parts.zero_point =
        unpack(node, as_matrix(node, given, "zero point", columns, bytes_for(blocks, codes)), codes, blocks);
  } else if (given) {
    require_type(given, "zero point", {kUint8, kFloat32, kFloat16, kBfloat16});
    parts.zero_point = as_matrix(node, given, "zero point", columns, blocks);
  }

  Value* groups = node.optional_input(4);
  const int64_t block = groups ? apply_groups(node, groups, block_size, x, parts) : block_size;
  Value* weight = swap_axes(node, dequantize(node, parts, {1, block}, x->element()), 0, 1);
  return plus_bias(node, multiply(node, x, weight, product_at_accuracy_level(node)), node.optional_input(5));
}

// bitsandbytes' two code books, FP4 and NF4.
constexpr std::array<std::array<float, 16>, 2> kCodeBooks{{
    {0, 1.F / 192, 2.F / 3, 1, 1.F / 3, 0.5F, 1.F / 6, 0.25F,  //
     -0.F, -1.F / 192, -2.F / 3, -1, -1.F / 3, -0.5F, -1.F / 6, -0.25F},
    {-1, -0.6961928F, -0.52507305F, -0.3949175F, -0.28444138F, -0.18477343F, -0.091050036F, 0,  //
     0.0795803F, 0.1609302F, 0.2461123F, 0.33791524F, 0.44070983F, 0.562617F, 0.72295684F, 1},
}};

// The two values of each byte, of which the high nibble comes first.
ir::Tensor values_of_bytes(int64_t code_book) {
  if (code_book < 0 || code_book >= std::ssize(kCodeBooks))
    fail(ErrorKind::kInvalidModel, "there is no quant_type {}", code_book);
  ir::Tensor table = ir::Tensor::allocate(kFloat32, {256, 2});
  ir::for_each_index(table.shape, [&](const ir::Extents& at) {
    table.set(at, ir::Scalar::real(kCodeBooks[code_book][at[1] == 0 ? at[0] / 16 : at[0] % 16]));
  });
  return table;
}

// No encoding has a code book, so this spells out the weight's values, for constant folding to compute.
Results matmul_bnb4(NodeView& node) {
  Value* x = node.input(0);
  require_type(x, "input", {kFloat32, kFloat16, kBfloat16});
  require_type(node.input(1), "weight", {kUint8});
  require_type(node.input(2), "absmax", {x->element()});
  require_default(node, "training_mode");
  require_default(node, "transB", 1);
  const ir::Shape shape{extent_attribute(node, "N"), extent_attribute(node, "K")};
  const int64_t block_size = extent_attribute(node, "block_size");
  const ir::Size count = ir::product(shape);

  Value* bytes = as_matrix(node, node.input(1), "weight", 1, bytes_for(count, kUint4));
  Value* table = node.constant(values_of_bytes(node.attribute<int64_t>("quant_type")));
  Value* pairs = node.add(ir::Gather{0}, {table, node.cast(bytes, kInt64)});
  Value* values = node.add(ir::Slice{0, 0, count}, {node.reshape(pairs, {pairs->type().count()})});
  Value* blocks = split_into_blocks(node, node.cast(values, x->element()), 0, block_size);
  Value* scales = as_matrix(node, node.input(2), "absmax", 1, blocks->shape()[0]);
  blocks = node.apply(kMul, {blocks, node.reshape(scales, {blocks->shape()[0], 1})});
  Value* weight = node.reshape(join_blocks(node, blocks, 0, count), shape);
  return multiply(node, x, swap_axes(node, weight, 0, 1));
}

Results gather_block_quantized(NodeView& node) {
  ir::QuantizedTensor<Value*> parts{node.input(0), node.input(2), node.optional_input(3)};
  auto& [codes, scale, zero_point, unused] = parts;
  require_type(scale, "scale", {kFloat32, kFloat16, kBfloat16});
  if (zero_point) require_type(zero_point, "zero point", {codes->element()});
  const int64_t gather_axis = resolve_axis(node.integer("gather_axis", 0), codes->rank());
  const int64_t quantize_axis = resolve_axis(node.integer("quantize_axis", 1), codes->rank());
  if (bits_of(codes->element()) > 8 || codes->element() == kBool)
    fail(ErrorKind::kUnsupported, "its data is {}, not codes", codes->element());
  // Only FP8 and FP4 may share scales along the other axes, or take a whole axis as one block.
  const bool is_minifloat = is_float(codes->element());
  ir::Axes block(codes->rank(), is_minifloat ? kBroadcast : 1);
  block[quantize_axis] = node.integer("block_size", 128);
  if (block[quantize_axis] < (is_minifloat ? 0 : 1))
    fail(ErrorKind::kInvalidModel, "its block_size is {}", block[quantize_axis]);
  if (scale->rank() != codes->rank())
    fail(ErrorKind::kInvalidModel, "the scale is {}, but the data is {}", scale->type(), codes->type());

  const ElementType packed = unsigned_codes(node.integer("bits", 4));
  if (is_integer(codes->element()) && codes->element() != kUint8 &&
      bits_of(packed) != bits_of(codes->element())) {
    fail(ErrorKind::kInvalidModel, "bits is {}, but its data is {}", bits_of(packed), codes->element());
  }
  if (codes->element() == kUint8) {
    codes = unpack(node, codes, packed, codes->shape().back() * (8 / bits_of(packed)));
    if (zero_point) {
      ir::Shape stored = scale->shape();
      stored.back() = bytes_for(stored.back(), packed);
      require_shape(node, zero_point, "zero point", stored);
    }
    zero_point =
        zero_point ? unpack(node, zero_point, packed, scale->shape().back()) : middle_code(node, packed);
  }
  return node.add(ir::Gather{gather_axis}, {dequantize(node, parts, block, scale->element()), node.input(1)});
}

}  // namespace

OperatorTable block_weight_operators() {
  return {
      {"com.microsoft.GatherBlockQuantized", gather_block_quantized},
      {"com.microsoft.MatMulBnb4", matmul_bnb4},
      {"com.microsoft.MatMulNBits", matmul_n_bits},
  };
}

}  // namespace tilefuse::frontend::microsoft
