// Moves each dequantization down to the matmul or gather that needs it, so that whatever lay between
// rearranges the codes instead of their values. It also recognises one that is spelled out as a cast, a
// subtraction and a product, which folding would turn into a weight at full precision.
#include <algorithm>

#include "ir/ops/elementwise.h"
#include "ir/ops/indexing.h"
#include "ir/ops/matmul.h"
#include "ir/ops/quantized.h"
#include "ir/ops/views.h"
#include "passes/passes.h"
#include "passes/quantized_operand.h"

namespace tilefuse::passes {
namespace {

using ir::Function;
using ir::Node;
using ir::Size;
using ir::Value;

constexpr int64_t kWhole = ir::Encoding::kWhole;

bool divides(const Size& part, const Size& whole) {
  return part != 0 && floor_div(whole, part) * part == whole;
}

// The blocks of `to` that hold the same elements as these blocks of `from`, where both are a few axes with
// one product. The blocks must be runs of equal length in row-major order.
std::optional<ir::Axes> reblock(std::span<const Size> from, std::span<const int64_t> block,
                                std::span<const Size> to) {
  Size run = 1;
  bool is_run_complete = false;
  for (size_t axis = from.size(); axis-- > 0;) {
    if (from[axis] == 1) continue;
    if (is_run_complete && block[axis] != 1) return std::nullopt;
    if (block[axis] != kWhole && ir::product(from.first(axis)) != 1 && !divides(block[axis], from[axis]))
      return std::nullopt;
    run = run * (block[axis] == kWhole ? from[axis] : block[axis]);
    is_run_complete |= block[axis] != kWhole;
  }
  ir::Axes result(to.size(), kWhole);
  for (size_t axis = to.size(); is_run_complete && axis-- > 0;) {
    if (divides(to[axis], run)) {
      run = floor_div(run, to[axis]);
    } else if (run.constant() && (ir::product(to.first(axis)) == 1 || divides(run, to[axis]))) {
      result[axis] = std::exchange(run, 1).constant_term();
    } else {
      return std::nullopt;
    }
  }
  return result;
}

// The same for whole shapes, which are cut wherever the products of their trailing axes meet.
std::optional<ir::Axes> reblock_reshape(const ir::Shape& from, const ir::Axes& block, const ir::Shape& to) {
  if (std::ranges::contains(from, 0)) return std::nullopt;
  ir::Axes result(to.size(), kWhole);
  size_t to_end = to.size();
  for (size_t end = from.size(), begin = end; begin-- > 0;) {
    const std::span<const Size> part = std::span(from).subspan(begin, end - begin);
    size_t to_begin = to_end;
    const auto to_part = [&] { return std::span(to).subspan(to_begin, to_end - to_begin); };
    while (to_begin > 0 && (begin == 0 || ir::product(to_part()) != ir::product(part))) --to_begin;
    if (begin > 0 && ir::product(to_part()) != ir::product(part)) continue;
    const std::optional<ir::Axes> extents = reblock(part, std::span(block).subspan(begin), to_part());
    if (!extents) return std::nullopt;
    std::ranges::copy(*extents, result.begin() + to_begin);
    end = begin;
    to_end = to_begin;
  }
  return result;
}

class Sinker {
 public:
  Sinker(ir::Graph& graph, ir::Remarks& remarks) : graph_(graph), remarks_(remarks) {}

  // Makes `value` the result of a single Dequantize if it can be, by rewriting the nodes that lead to it.
  void sink_into(Value* value) {
    std::vector<const Node*> chain;
    for (; value && !value->producer_as<ir::Dequantize>() && !is_cast_of_codes(*value);
         value = source_of(value)) {
      chain.push_back(value->producer());
      if (chain.size() > kLongestChain) return;
    }
    if (!value) return;
    if (is_cast_of_codes(*value)) value = replace(*value->producer(), cast_as_quantized(*value), {});
    for (; value && !chain.empty(); chain.pop_back()) {
      const Node& node = *chain.back();
      const Node& source = *value->producer();
      origins_ = node.origins;
      QuantizedOperand quantized = QuantizedOperand::of(value).value();
      const bool is_moved = pass_through(node, value, quantized);
      if (!is_moved)
        remarks_.record("dequantize + matmul", source.origins,
                        "it cannot be moved past " + ir::describe(node.origins));
      value = is_moved ? replace(node, quantized, source.origins) : nullptr;
    }
  }

  bool changed() const { return changed_; }

 private:
  // Bounds the search behind each operand, most of which never were codes.
  static constexpr size_t kLongestChain = 8;

  static const ir::Elementwise* elementwise(const Value& value) {
    return value.producer_as<ir::Elementwise>();
  }

  static bool is_cast_of_codes(const Value& value) {
    if (!elementwise(value) || elementwise(value)->function != Function::kCast || value.rank() < 2)
      return false;
    const ElementType codes = value.producer()->input(0)->element();
    const bool is_exact = codes == ElementType::kFloat8E8m0 ? value.element() == ElementType::kFloat32
                                                            : ir::is_float32_or_half(value.element());
    return bits_of(codes) <= 8 && codes != ElementType::kBool && is_exact;
  }

  static bool is_all_ones(const Value& value) {
    return value.producer_as<ir::Broadcast>() ? is_all_ones(*value.producer()->input(0))
                                              : value.scalar() == 1;
  }

  // The input through which codes could reach `value`, if any.
  static Value* source_of(const Value* value) {
    const Node* node = value->producer();
    if (!node) return nullptr;
    if (const ir::Elementwise* op = elementwise(*value)) {
      if (op->function == Function::kMul)
        return node->input(node->input(0)->shape() == value->shape() ? 0 : 1);
      return op->function == Function::kCast || op->function == Function::kSub ? node->input(0) : nullptr;
    }
    const ir::Op& op = node->op();
    const bool moves = op.as<ir::Transpose>() || op.as<ir::Reshape>() || op.as<ir::Slice>() ||
                       (op.as<ir::Gather>() && node->input(0)->rank() > 2);  // A matrix gets a Lookup.
    return moves ? node->input(0) : nullptr;
  }

  QuantizedOperand cast_as_quantized(const Value& cast) {
    const ir::Tensor one = ir::Tensor::scalar(ElementType::kFloat32, ir::Scalar::real(1));
    const ir::Axes block(cast.rank(), kWhole);
    const ir::Extents ones = ir::evaluate(ir::blocks_of(cast.shape(), block), {});
    return {{true, block, cast.element()},
            {cast.producer()->input(0), graph_.add_constant({one.broadcast_to(ones), one.owner})}};
  }

  Value* replace(const Node& node, const QuantizedOperand& quantized, ir::Origins origins) {
    ir::merge_origins(origins, node.origins);
    Value* result = quantized.dequantize(graph_, origins);
    graph_.replace(node.output(), result);
    changed_ = true;
    return result;
  }

  // Applies `op` to the codes, and `for_blocks` to what there is one of for each block.
  void apply(QuantizedOperand& quantized, const ir::Op& op, const ir::Op& for_blocks,
             const ir::Values& more = {}) {
    const auto rewrite = [&](const ir::Op& how, Value*& part) {
      ir::Values inputs{part};
      if (!how.is_view()) inputs.insert(inputs.end(), more.begin(), more.end());
      part = graph_.add(how, inputs, origins_);
    };
    rewrite(op, quantized.parts.codes);
    for (Value** part : quantized.block_parameters()) rewrite(for_blocks, *part);
  }

  // Changes `quantized`, which gives `source`, to give the result of `node`. If it cannot, adds no node.
  bool pass_through(const Node& node, const Value* source, QuantizedOperand& quantized) {
    ir::Axes& block = quantized.encoding.block;
    const ir::Shape& shape = node.output()->shape();
    if (const auto* transpose = node.op().as<ir::Transpose>()) {
      std::ranges::transform(transpose->permutation, block.begin(),
                             [old = block](int64_t axis) { return old[axis]; });
      apply(quantized, *transpose, *transpose);
    } else if (node.op().as<ir::Reshape>()) {
      const std::optional<ir::Axes> extents = reblock_reshape(source->shape(), block, shape);
      if (!extents) return false;
      block = *extents;
      apply(quantized, node.op(), ir::Reshape{ir::blocks_of(shape, block)});
    } else if (const auto* slice = node.op().as<ir::Slice>()) {
      const int64_t extent = block[slice->axis];
      if (extent > 1 && (slice->step != 1 || !divides(extent, slice->start))) return false;
      const Size start = extent == kWhole ? 0 : floor_div(slice->start, extent);
      apply(quantized, *slice,
            ir::Slice{slice->axis, start, ir::blocks_of(shape, block)[slice->axis], slice->step});
    } else if (const auto* gather = node.op().as<ir::Gather>()) {
      const int64_t extent = block[gather->axis];
      if (extent > 1) return false;
      block.insert(block.erase(block.begin() + gather->axis), node.input(1)->rank(), extent);
      apply(quantized, *gather, extent == 1 ? node.op() : ir::Reshape{ir::blocks_of(shape, block)},
            {node.input(1)});
    } else if (elementwise(*node.output())->function == Function::kCast) {
      return pass_through_cast(quantized.encoding, node.output()->element());
    } else {
      return take_parameter(node, source, quantized);
    }
    return true;
  }

  static bool pass_through_cast(ir::Encoding& encoding, ElementType target) {
    if (!ir::is_float32_or_half(encoding.decoded) || !ir::is_float32_or_half(target)) return false;
    if (encoding.decoded != ElementType::kFloat32 && encoding.decoded != target) {
      if (encoding.rounded != ElementType::kFloat32 && encoding.rounded != encoding.decoded) return false;
      encoding.rounded = encoding.decoded;
    }
    encoding.decoded = target;
    return true;
  }

  // Makes what is subtracted from bare codes their zero point, or what multiplies them their scale.
  bool take_parameter(const Node& node, const Value* source, QuantizedOperand& quantized) {
    auto& [encoding, parts] = quantized;
    Value* parameter = node.input(node.input(0) == source ? 1 : 0);
    const bool is_scale = elementwise(*node.output())->function == Function::kMul;
    const bool is_bare = is_all_ones(*parts.scale) && encoding.rounded == ElementType::kFloat32 &&
                         (is_scale || !encoding.has_zero_point);
    if (!is_bare || !is_float(encoding.decoded) || node.output()->type() != source->type()) return false;

    ir::Shape shape = parameter->shape();
    shape.insert(shape.begin(), source->rank() - shape.size(), 1);
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] == 1) continue;
      if (shape[axis] != source->shape()[axis] || encoding.block[axis] > 1) return false;
      encoding.block[axis] = 1;
    }
    const ir::Shape blocks = ir::blocks_of(source->shape(), encoding.block);
    if (blocks == source->shape()) return false;  // One for each element: this is no quantization.

    (is_scale ? parts.scale : parts.zero_point) = parameter;
    encoding.has_zero_point |= !is_scale;
    for (Value** part : {&parts.scale, &parts.zero_point}) {
      if (*part && (*part)->shape() != blocks) *part = graph_.add(ir::Broadcast{blocks}, {*part}, origins_);
    }
    return true;
  }

  ir::Graph& graph_;
  ir::Remarks& remarks_;
  ir::Origins origins_;
  bool changed_ = false;
};

}  // namespace

bool sink_dequantize(ir::Graph& graph, ir::Remarks& remarks) {
  Sinker sinker(graph, remarks);
  for (const Node* node : graph.sorted_nodes()) {
    if (node->is_erased()) continue;
    if (node->op().as<ir::MatMul>()) {
      sinker.sink_into(node->input(0));
      sinker.sink_into(node->input(1));
    } else if (node->op().as<ir::Gather>()) {
      sinker.sink_into(node->input(0)->rank() > 2 ? node->output() : node->input(0));
    } else if (node->op().as<ir::Dequantize>()) {
      sinker.sink_into(node->input(1));  // A scale may be quantized in its turn.
    }
  }
  return sinker.changed();
}

}  // namespace tilefuse::passes
