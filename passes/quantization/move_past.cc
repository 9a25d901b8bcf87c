#include "passes/quantization/move_past.h"

#include <algorithm>

#include "ir/ops/elementwise.h"
#include "ir/ops/indexing.h"
#include "ir/ops/views.h"
#include "passes/quantization/reblock.h"

namespace tilefuse::passes {
namespace {

using ir::Value;
using enum ElementType;
using enum ir::Function;

constexpr int64_t kWhole = ir::Encoding::kWhole;

bool is_all_ones(const Value& value) {
  return value.producer_as<ir::Broadcast>() ? is_all_ones(*value.producer()->input(0)) : value.scalar() == 1;
}

// Each `past` changes the operand to give the node's result, or else leaves the graph alone and says no.
class Mover {
 public:
  Mover(ir::Graph& graph, const ir::Node& node)
      : graph_(graph),
        node_(node),
        source_(*source_of(*node.output())),
        shape_(node.output()->shape()),
        operand_(QuantizedOperand::of(&source_).value()),
        encoding_(operand_.encoding),
        block_(encoding_.block) {}

  template <class... Ops>
  std::optional<QuantizedOperand> past_one_of() {
    const bool is_moved = ((node_.op().as<Ops>() && past(*node_.op().as<Ops>())) || ...);
    return is_moved ? std::optional(operand_) : std::nullopt;
  }

 private:
  Value* add(const ir::Op& op, const ir::Values& inputs) { return graph_.add(op, inputs, node_.origins); }

  // Applies the node's op to the codes, and `for_blocks` to what there is one of for each block.
  bool rearrange(const ir::Op& for_blocks) {
    const auto rewrite = [&](const ir::Op& op, Value* part) {
      return op.is_view() ? add(op, {part}) : add(op, {part, node_.input(1)});
    };
    operand_.parts.codes = rewrite(node_.op(), operand_.parts.codes);
    for (Value** part : operand_.block_parameters()) *part = rewrite(for_blocks, *part);
    return true;
  }

  // Repeats the parameters along the axes whose blocks have been made smaller.
  void spread_parameters(QuantizedOperand& operand) {
    const ir::Shape blocks = ir::blocks_of(operand.parts.codes->shape(), operand.encoding.block);
    for (Value** part : operand.block_parameters()) {
      if ((*part)->shape() != blocks) *part = add(ir::Broadcast{blocks}, {*part});
    }
  }

  bool past(const ir::Transpose& op) {
    std::ranges::transform(op.permutation, block_.begin(),
                           [old = block_](int64_t axis) { return old[axis]; });
    return rearrange(op);
  }

  bool past(const ir::Reshape& /*op*/) {
    std::optional<ir::Axes> extents = reblock(source_.shape(), block_, shape_);
    // Scales for the inner of two axes that merge have to be repeated along the outer one.
    for (size_t axis = block_.size(); !extents && axis-- > 0;) {
      ir::Axes finer = block_;
      if (finer[axis] == kWhole) finer[axis] = 1;
      if (ir::blocks_of(source_.shape(), finer) == source_.shape()) continue;
      extents = reblock(source_.shape(), finer, shape_);
      if (extents) block_ = finer;
    }
    if (!extents) return false;
    spread_parameters(operand_);
    block_ = *extents;
    return rearrange(ir::Reshape{ir::blocks_of(shape_, block_)});
  }

  bool past(const ir::Slice& op) {
    const int64_t extent = block_[op.axis];
    if (extent > 1 && (op.step != 1 || !divides(extent, op.start))) return false;
    const ir::Size start = extent == kWhole ? 0 : floor_div(op.start, extent);
    return rearrange(ir::Slice{op.axis, start, ir::blocks_of(shape_, block_)[op.axis], op.step});
  }

  bool past(const ir::Broadcast& /*op*/) {
    ir::Shape before = source_.shape();
    before.insert(before.begin(), shape_.size() - before.size(), 1);
    block_.insert(block_.begin(), shape_.size() - block_.size(), kWhole);
    for (size_t axis = 0; axis < shape_.size(); ++axis) {
      if (before[axis] == 1) block_[axis] = kWhole;
      if (block_[axis] != kWhole && before[axis] != shape_[axis]) return false;
    }
    return rearrange(ir::Reshape{ir::blocks_of(shape_, block_)});
  }

  bool past(const ir::Gather& op) {
    const int64_t extent = block_[op.axis];
    if (extent > 1) return false;
    block_.insert(block_.erase(block_.begin() + op.axis), node_.input(1)->rank(), extent);
    return rearrange(extent == 1 ? node_.op() : ir::Reshape{ir::blocks_of(shape_, block_)});
  }

  bool past(const ir::Concat& op) {
    const auto types_of = [](const QuantizedOperand& operand) {
      std::vector<std::pair<ElementType, size_t>> types;
      for (const Value* part : operand.encoding.inputs(operand.parts))
        types.emplace_back(part->element(), part->rank());
      return types;
    };
    std::vector<QuantizedOperand> pieces;
    for (const Value* input : node_.inputs()) {
      const std::optional<QuantizedOperand> piece = QuantizedOperand::of(input);
      const int64_t extent = std::max<int64_t>(block_[op.axis], 1);
      const bool ends_a_block =
          pieces.size() + 1 == node_.inputs().size() || divides(extent, input->shape()[op.axis]);
      if (!piece || piece->encoding != encoding_ || types_of(*piece) != types_of(operand_) || !ends_a_block)
        return false;
      pieces.push_back(*piece);
    }
    if (encoding_.has_outer_scale) return false;

    if (block_[op.axis] == kWhole) block_[op.axis] = 1;
    std::vector<ir::Values> parts(1 + encoding_.parameter_count());
    for (QuantizedOperand& piece : pieces) {
      piece.encoding = encoding_;
      spread_parameters(piece);
      // Each piece may have a scalar zero point of its own.
      if (encoding_.has_zero_point)
        piece.parts.zero_point = add(ir::Broadcast{piece.parts.scale->shape()}, {piece.parts.zero_point});
      const ir::Values own = encoding_.inputs(piece.parts);
      for (size_t part = 0; part < parts.size(); ++part) parts[part].push_back(own[part]);
    }
    operand_.parts = {add(op, parts[0]), add(op, parts[1]),
                      encoding_.has_zero_point ? add(op, parts[2]) : nullptr};
    return true;
  }

  bool past(const ir::Elementwise& op) {
    if (op.function == kCast) return past_cast(op.target);
    Value* parameter = node_.input(node_.input(0) == &source_ ? 1 : 0);
    const bool scales = op.function == kMul || op.function == kDiv;
    const bool is_whole_number = !is_float(encoding_.decoded);
    if (node_.output()->type() != source_.type() || encoding_.rounded != kFloat32 ||
        (is_whole_number && scales))
      return false;

    const bool is_bare = is_all_ones(*operand_.parts.scale) && (scales || !encoding_.has_zero_point);
    if (!is_bare) return scales && past_second_scale(op.function, parameter);
    if (!cut_blocks_for(*parameter)) return false;
    if (scales) {
      operand_.parts.scale = as_factor(op.function, parameter);
    } else {
      operand_.parts.zero_point = op.function == kAdd ? add(ir::Elementwise{kNeg}, {parameter}) : parameter;
      encoding_.has_zero_point = true;
    }
    spread_parameters(operand_);
    return true;
  }

  bool past_cast(ElementType target) {
    if (!ir::is_float32_or_half(target)) return false;
    // Bare codes of 8 bits are the same in every type that they may have been cast to.
    const bool is_bare = is_all_ones(*operand_.parts.scale) && bits_of(operand_.parts.codes->element()) <= 8;
    const bool was_exact = encoding_.decoded == kFloat32 ||
                           (is_bare && (encoding_.decoded == kInt32 || !encoding_.has_zero_point));
    if (!was_exact && encoding_.decoded != target) {
      if (!is_float(encoding_.decoded) ||
          (encoding_.rounded != kFloat32 && encoding_.rounded != encoding_.decoded))
        return false;
      encoding_.rounded = encoding_.decoded;
    }
    encoding_.decoded = target;
    return true;
  }

  bool past_second_scale(ir::Function function, Value* parameter) {
    if (encoding_.has_outer_scale || parameter->type().count() != 1) return false;
    operand_.parts.outer_scale = as_factor(function, add(ir::Reshape{}, {parameter}));
    encoding_.has_outer_scale = true;
    return true;
  }

  Value* as_factor(ir::Function function, Value* parameter) {
    if (function == kMul) return parameter;
    Value* one = graph_.add_constant(ir::Tensor::scalar(kFloat32, ir::Scalar::real(1)));
    return add(ir::Elementwise{kDiv}, {one, add(ir::Elementwise{kCast, kFloat32}, {parameter})});
  }

  // Makes the blocks one element long wherever `parameter` varies.
  bool cut_blocks_for(const Value& parameter) {
    ir::Shape shape = parameter.shape();
    shape.insert(shape.begin(), shape_.size() - shape.size(), 1);
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] == 1) continue;
      if (shape[axis] != shape_[axis] || block_[axis] > 1) return false;
      block_[axis] = 1;
    }
    return ir::blocks_of(shape_, block_) != shape_;  // One parameter for each element is no quantization.
  }

  ir::Graph& graph_;
  const ir::Node& node_;
  const Value& source_;
  const ir::Shape& shape_;
  QuantizedOperand operand_;
  ir::Encoding& encoding_;
  ir::Axes& block_;
};

}  // namespace

Value* source_of(const Value& value) {
  const ir::Node* node = value.producer();
  if (!node) return nullptr;
  const ir::Op& op = node->op();
  if (const auto* elementwise = op.as<ir::Elementwise>()) {
    const ir::Function function = elementwise->function;
    if (function == kAdd || function == kMul)
      return node->input(node->input(0)->shape() == value.shape() ? 0 : 1);
    return function == kCast || function == kSub || function == kDiv ? node->input(0) : nullptr;
  }
  // A gather from a matrix becomes a Lookup instead.
  if (op.traits().indexed_axis && node->input(0)->rank() == 2) return nullptr;
  return op.traits().moves_elements ? node->input(0) : nullptr;
}

std::optional<QuantizedOperand> move_past(ir::Graph& graph, const ir::Node& node) {
  return Mover(graph, node)
      .past_one_of<ir::Transpose, ir::Reshape, ir::Slice, ir::Broadcast, ir::Gather, ir::Concat,
                   ir::Elementwise>();
}

}  // namespace tilefuse::passes
