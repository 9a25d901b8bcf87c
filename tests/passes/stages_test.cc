#include "passes/stages.h"

#include <map>

#include "frontend/importer.h"
#include "ir/graph/interpreter.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/matmul.h"
#include "ir/ops/random.h"
#include "passes/quantization/quantize_weights.h"
#include "tests/testing.h"

namespace tilefuse::passes {
namespace {

class Stages : public testing::Test {
 protected:
  static ir::Graph imported(const test::Model& model) {
    return frontend::import_model(frontend::ModelSource::of_file(model.path()));
  }
  static std::vector<ir::Node*> matmuls_of(ir::Graph& graph) {
    std::vector<ir::Node*> nodes = graph.sorted_nodes();
    std::erase_if(nodes, [](const ir::Node* node) { return !node->op().as<ir::MatMul>(); });
    return nodes;
  }

  ir::Remarks remarks;
  PassManager passes{remarks, {}, PassManager::Verify::kEachPass};
};

TEST_F(Stages, FormatsCanFollowFromObservedActivations) {
  const Tensor first = test::tensor_of({32, 32}, std::vector<double>(1024, 0.5));
  ir::Graph graph =
      imported(test::Model("(float[1, 32] x) => (y) <" + test::weight("a", first) + ", " +
                           test::weight("b", test::normal({32, 32})) +
                           "> { [quiet] p = MatMul(x, a)  r = Relu(p)  [loud] y = MatMul(r, b) }"));
  canonicalize(graph, passes);

  const std::vector<ir::Node*> matmuls = matmuls_of(graph);
  const std::vector<float> ones(32, 1);
  const std::vector<ir::Tensor> seen =
      ir::interpret(graph.clone({matmuls[0]->input(0), matmuls[1]->input(0)}),
                    std::array{ir::TensorView::dense(ElementType::kFloat32, {1, 32}, ones.data())}, {});
  const std::map<std::string, double> levels{{"quiet", seen[1].get({}).as_real()},
                                             {"loud", seen[2].get({}).as_real()}};
  EXPECT_EQ(levels.at("loud"), 16);

  const auto by_level = [&](ir::Graph& model) {
    std::vector<QuantizedLayer> report;
    for (const Layer& layer : find_layers(model, {}, 8)) {
      const bool is_loud = levels.at(layer.weights.front().nodes().names().front()) > 10;
      install(layer, round_to_nearest(layer, *weight_format_named(is_loud ? "int8" : "mxfp4")), report);
    }
  };
  quantize(graph, {.precision = {.quantize_weights = by_level}}, passes);
  EXPECT_EQ(matmuls_of(graph)[0]->input(1)->element(), ElementType::kFloat4E2m1);
  EXPECT_EQ(matmuls_of(graph)[1]->input(1)->element(), ElementType::kInt8);
}

TEST_F(Stages, APassLooksAgainOnlyNearAChange) {
  ir::Graph graph;
  ir::Value* value = graph.add_input("x", {ElementType::kFloat32, {1}});
  for (int i = 0; i < 1000; ++i)
    value = graph.add(ir::Elementwise{i == 500 ? ir::Function::kAbs : ir::Function::kNeg}, {value});
  graph.add_output("y", value);

  static std::vector<size_t> lengths;
  lengths.clear();
  const auto drop_abs = [](PassContext& context) {
    lengths.push_back(context.worklist.size());
    const auto found =
        std::ranges::find(context.worklist, ir::Op(ir::Elementwise{ir::Function::kAbs}), &ir::Node::op);
    if (found != context.worklist.end()) context.graph.replace((*found)->output(), (*found)->input(0));
    return found != context.worklist.end();
  };
  passes.run(graph, {{"drop_abs", drop_abs}});
  // The node before the change, the one after it, and the 16 whose rules could reach that.
  EXPECT_EQ(lengths, (std::vector<size_t>{1000, 18}));
}

TEST_F(Stages, EachPassIsReportedWithTheGraphThatItLeft) {
  const test::Model model("(float[n] x) => (y) { s = Sigmoid(x)  y = Mul(x, s) }");
  test::Strings stages;
  std::string first_with_silu;
  model.compile({.on_pass = [&](const PassReport& report) {
    if (stages.empty() || stages.back() != report.stage) stages.emplace_back(report.stage);
    if (first_with_silu.empty() && report.graph().contains("silu")) first_with_silu = report.pass;
  }});
  EXPECT_EQ(stages, (test::Strings{"import", "canonicalize", "quantize", "fuse", "shard", "schedule"}));
  EXPECT_EQ(first_with_silu, "fuse_activations");
}

}  // namespace
}  // namespace tilefuse::passes
