#include "calibration/executable.h"

#include "backend/schedule/scheduler.h"
#include "ir/ops/matmul.h"
#include "ir/ops/views.h"

namespace tilefuse::calibration {
namespace {

ir::Graph product_graph(bool transposes_left) {
  ir::Graph graph;
  const ir::Size rows = graph.signature().add_symbol("rows");
  const ir::Size depth = graph.signature().add_symbol("depth");
  const ir::Size columns = graph.signature().add_symbol("columns");
  ir::Value* a = graph.add_input(
      "a", {ElementType::kFloat32, transposes_left ? ir::Shape{depth, rows} : ir::Shape{rows, depth}});
  ir::Value* b = graph.add_input("b", {ElementType::kFloat32, {depth, columns}});
  if (transposes_left) a = graph.add(ir::Transpose{{1, 0}}, {a});
  graph.add_output("product", graph.add(ir::MatMul{}, {a, b}));
  return graph;
}

}  // namespace

Compiled compile(ir::Graph graph, const passes::Options& options, const runtime::Device& cpu) {
  ir::Remarks remarks;
  passes::PassManager manager(remarks);
  passes::Optimized optimized = passes::optimize(std::move(graph), options, manager);
  return {std::make_shared<const runtime::Shards>(
              schedule::make_plans(std::move(optimized.shards), cpu, {}, remarks)),
          std::move(optimized.decoder)};
}

std::vector<ir::Tensor> Executable::run(std::span<const ir::TensorView> inputs) {
  std::vector<ir::Tensor> outputs;
  ranks_.run(inputs, [&](std::span<ir::TensorView> wanted) {
    for (ir::TensorView& view : wanted)
      view = outputs.emplace_back(ir::Tensor::allocate(view.type, view.shape));
  });
  return outputs;
}

Multiplier::Multiplier(const runtime::Device& cpu)
    : plain_(product_graph(false), cpu), transposed_(product_graph(true), cpu) {}

Matrix Multiplier::run(Executable& executable, const Matrix& a, const Matrix& b) {
  return Matrix::of(executable.run(std::array<ir::TensorView, 2>{a.tensor(), b.tensor()}).front());
}

}  // namespace tilefuse::calibration
