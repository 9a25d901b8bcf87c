#include "ir/graph/graph.h"

#include "ir/graph/interpreter.h"
#include "ir/graph/printer.h"
#include "ir/graph/verifier.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/matmul.h"
#include "ir/ops/random.h"
#include "ir/ops/views.h"
#include "tests/testing.h"

namespace tilefuse::ir {
namespace {

using test::fails;

class Graphs : public testing::Test {
 protected:
  Graph graph;
  Value* x = graph.add_input("x", {ElementType::kFloat32, {graph.signature().add_symbol("n"), 2}});

  Value* negate(Value* value) { return graph.add(Elementwise{Function::kNeg}, {value}, {"neg"}); }
};

TEST_F(Graphs, PrintsOneNodeALine) {
  Value* flipped = graph.add(Transpose{{1, 0}}, {x}, {"flip"});
  Value* product = graph.add(MatMul{}, {flipped, x}, {"mm"});
  graph.add_output("y", graph.add(Elementwise{Function::kMax},
                                  {product, graph.add_constant(Tensor::scalar(x->element(), {}))}));
  EXPECT_EQ(print(graph),
            "%0: float32[n, 2] = input 'x'\n"
            "%1: float32[2, n] = Transpose(permutation=[1, 0]) %0  # 'flip'\n"
            "%2: float32[2, 2] = MatMul(epilogue=$0) %1, %0  # 'mm'\n"
            "%3: float32[2, 2] = Elementwise(function=max) %2, 0\n"
            "output 'y' = %3\n");
}

TEST_F(Graphs, ReplacingAValueErasesWhatOnlyItNeeded) {
  Value* inner = negate(x);
  Value* outer = negate(inner);
  graph.add_output("y", graph.add(Elementwise{Function::kMul}, {outer, outer}));
  graph.replace(outer, x);
  verify(graph);
  EXPECT_TRUE(inner->producer()->is_erased());
  EXPECT_EQ(graph.sorted_nodes().size(), 1);
  EXPECT_EQ(x->uses().size(), 2);
}

TEST_F(Graphs, TheVerifierFindsACycle) {
  Value* first = negate(x);
  graph.add_output("y", negate(first));
  graph.set_input(first->producer(), 0, graph.outputs()[0]);
  EXPECT_TRUE(fails([&] { verify(graph); }, ErrorKind::kInternal, {"depends on it"}));
}

TEST_F(Graphs, TheVerifierFindsAStaleType) {
  graph.add_output("y", negate(x));
  graph.set_input(graph.outputs()[0]->producer(), 0, graph.add(Transpose{{1, 0}}, {x}));
  EXPECT_TRUE(fails([&] { verify(graph); }, ErrorKind::kInternal, {"shape rule"}));
}

TEST_F(Graphs, TheVerifierFindsADeadReader) {
  graph.add_output("y", negate(x));
  negate(x);
  EXPECT_TRUE(fails([&] { verify(graph); }, ErrorKind::kInternal, {"lists 1 more uses"}));
  graph.erase_dead_code();
  verify(graph);
}

TEST_F(Graphs, ADeepChainNeedsNoDeepStack) {
  Value* value = x;
  for (int i = 0; i < 100'001; ++i) value = negate(value);
  graph.add_output("y", value);
  const std::array<float, 2> input{1, -2};
  const Tensor y =
      interpret(graph, std::array{TensorView::dense(x->element(), {1, 2}, input.data())}, {}).front();
  EXPECT_EQ(y.get({0, 1}).as_real(), 2);
  graph.replace(value, x);
  EXPECT_TRUE(x->uses().empty());
}

TEST_F(Graphs, ACloneChangesOnItsOwn) {
  Value* inner = negate(x);
  graph.add_output("y", negate(inner));
  const std::string before = print(graph);
  Graph copy = graph.clone();
  EXPECT_EQ(print(copy), before);
  copy.replace(copy.outputs()[0], copy.inputs()[0]);
  EXPECT_TRUE(copy.sorted_nodes().empty());
  EXPECT_EQ(print(graph), before);
}

TEST(Origins, KeepEachNameOnceHoweverLongTheChain) {
  Origins origins{"first"};
  for (int i = 0; i < 200'000; ++i) {
    Origins next{i % 2 == 0 ? "even" : "odd"};
    next.merge(origins);
    origins.merge(next);
  }
  EXPECT_EQ(origins.names(), (test::Strings{"first", "even", "odd"}));
}

TEST(Ops, AreRebuiltFromTheirNameAndAttributes) {
  const Op slice = Slice{1, 2, Size::symbol(0, "n"), -1};
  EXPECT_TRUE(make_op(slice.name(), slice.attributes()) == slice);
  EXPECT_TRUE(make_op("Slice", {{"count", Size(3)}}) == Op(Slice{.count = 3}));
  EXPECT_TRUE(
      fails([] { make_op("Slice", {{"stride", int64_t{1}}}); }, ErrorKind::kInvalidModel, {"stride"}));
  EXPECT_TRUE(fails([] { make_op("Slice", {{"axis", 1.5}}); }, ErrorKind::kInvalidModel, {"axis"}));
  EXPECT_TRUE(fails([] { make_op("Wobble", {}); }, ErrorKind::kUnsupported, {"Wobble"}));
}

}  // namespace
}  // namespace tilefuse::ir
