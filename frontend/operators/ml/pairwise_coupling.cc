#include "frontend/operators/ml/pairwise_coupling.h"

#include "frontend/operators/common/loops.h"
#include "frontend/operators/common/sequences.h"
#include "frontend/operators/common/subgraphs.h"
#include "ir/ops/reductions.h"
#include "ir/ops/views.h"

namespace tilefuse::frontend {
namespace {

using ir::Value;
using enum ir::Function;

constexpr int64_t kMostSweeps = 100;
constexpr double kTolerance = 0.005;  // Divided by the number of classes.

// Drops the axis.
Value* reduce(NodeView& node, ir::Reduction reduction, Value* x, int64_t axis) {
  ir::Shape shape = x->shape();
  shape.erase(shape.begin() + axis);
  return node.reshape(node.add(ir::Reduce{reduction, {axis}}, {x}), shape);
}

Value* entry(NodeView& node, Value* x, int64_t i) {
  return node.reshape(node.add(ir::Slice{0, i, 1}, {x}), {x->shape().begin() + 1, x->shape().end()});
}

// One pass of coordinate descent on p·Qp, which keeps the sum of p at 1. Rows that have converged stay as
// they are. Gives whether any row had not, and the new p.
OnnxValues sweep(Turn& turn) {
  NodeView& node = turn.node;
  Value* q = std::get<Value*>(turn.invariants.front());
  Value* p = std::get<Value*>(turn.carried.front());
  const int64_t classes = p->shape()[0].constant_term();
  const auto add = [&](Value* a, Value* b) { return node.apply(kAdd, {a, b}); };
  const auto times = [&](Value* a, Value* b) { return node.apply(kMul, {a, b}); };
  const auto over = [&](Value* a, Value* b) { return node.apply(kDiv, {a, b}); };
  Value* qp = reduce(node, ir::Reduction::kSum, times(q, p), 1);
  Value* pqp = reduce(node, ir::Reduction::kSum, times(p, qp), 0);
  Value* error = reduce(node, ir::Reduction::kMax, node.apply(kAbs, {node.apply(kSub, {qp, pqp})}), 0);
  Value* is_active =
      node.apply(kLessOrEqual, {node.scalar(kTolerance / static_cast<double>(classes), p), error});

  Value* next = p;
  Value* class_numbers = node.cast(positions(node, classes, 1), p->element());
  for (int64_t i = 0; i < classes; ++i) {
    Value* q_i = entry(node, q, i);
    Value* q_ii = entry(node, q_i, i);
    Value* qp_i = entry(node, qp, i);
    Value* step = over(node.apply(kSub, {pqp, qp_i}), q_ii);
    Value* total = with(node, kAdd, step, 1);
    Value* is_own = with(node, kEqual, class_numbers, static_cast<double>(i));
    next = over(node.apply(kSelect, {is_own, add(next, step), next}), total);
    pqp = over(add(pqp, times(step, add(times(step, q_ii), add(qp_i, qp_i)))), times(total, total));
    qp = over(add(qp, times(step, q_i)), total);
  }
  Value* active_rows = reduce(node, ir::Reduction::kSum, node.cast(is_active, p->element()), 0);
  return {node.apply(kLess, {node.scalar(0, p), active_rows}), node.apply(kSelect, {is_active, next, p})};
}

}  // namespace

Value* couple_pairwise(NodeView& node, Value* r) {
  const ir::Size classes = r->shape()[0];
  // Q[i][j] = -r[i][j] * r[j][i], and Q[i][i] is the sum of r[j][i] squared.
  Value* diagonal = reduce(node, ir::Reduction::kSum, node.apply(kMul, {r, r}), 0);
  Value* q =
      node.apply(kSelect, {node.apply(kEqual, {positions(node, classes, 2), positions(node, classes, 1)}),
                           diagonal, node.apply(kNeg, {node.apply(kMul, {r, swap_axes(node, r, 0, 1)})})});
  Value* uniform = node.add(ir::Broadcast{diagonal->shape()},
                            {node.scalar(1 / static_cast<double>(classes.constant_term()), r)});
  return std::get<Value*>(
      add_loop(node, {node.sizes({}, {kMostSweeps}), truth(node), {uniform}, {q}, sweep}).front());
}

}  // namespace tilefuse::frontend
