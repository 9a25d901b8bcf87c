#include "tilefuse/operator.h"

#include <numeric>

#include "tests/testing.h"

namespace tilefuse::test {
namespace {

using enum ErrorKind;

// Evaluates a polynomial on each element, in tiles of one row, and also gives each row's sum.
CustomOperator polynomial(const std::string& type) {
  return {.type = type,
          .attributes = {{"terms", std::vector<double>{0, 1}}, {"limit", int64_t{100}}, {"note", "none"}},
          .infer =
              [](const ShapeCall& call) {
                if (call.inputs[0].shape.size() != 2) throw std::invalid_argument("it takes a matrix");
                const Size rows = call.inputs[0].shape[0];
                call.require_at_most(rows, std::get<int64_t>(call.attributes.at("limit")), "too many rows");
                return std::vector{call.inputs[0], TensorType{ElementType::kFloat32, {rows}}};
              },
          .count_tiles = [](const KernelCall& call) { return call.inputs[0].shape()[0]; },
          .run =
              [](const KernelCall& call, int64_t row) {
                const int64_t width = call.inputs[0].shape()[1];
                const auto& terms = std::get<std::vector<double>>(call.attributes.at("terms"));
                const std::span y = call.outputs[0].elements<float>().subspan(row * width, width);
                for (int64_t i = 0; i < width; ++i) {
                  const double x = call.inputs[0].elements<float>()[row * width + i];
                  if (x < 0) throw std::domain_error(std::get<std::string>(call.attributes.at("note")));
                  y[i] = std::accumulate(terms.rbegin(), terms.rend(), 0.0,
                                         [&](double sum, double term) { return sum * x + term; });
                }
                call.outputs[1].elements<float>()[row] = std::reduce(y.begin(), y.end());
              }};
}

class CustomOperators : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    [[maybe_unused]] static const bool once = (register_operator(polynomial("Polynomial")), true);
  }
};

TEST_F(CustomOperators, GetDenseTensorsWhateverIsAroundThem) {
  const Model model(R"((float[n, 1, m] x) => (y, sums) <int64[1] one = {1}> {
      flat = Squeeze(x, one)  turned = Transpose(flat)
      p, sums = Polynomial<terms = [1.0, 0.0, 2.0]>(turned)  y = Transpose(p) })");
  const Tensors inputs{tensor_of({2, 1, 3}, {0, 1, 2, 3, 4, 5})};
  const Folder folder;
  model.compile().save(folder / "m.plan");
  for (const Tensors& outputs :
       {model.run(inputs), model.reference(inputs), Session(Plan::load(folder / "m.plan")).run(inputs),
        Session(model.compile({.tensor_parallel = 2})).run(inputs)}) {
    EXPECT_EQ(values_of(outputs[0]), (std::vector<double>{1, 3, 9, 19, 33, 51}));
    EXPECT_EQ(values_of(outputs[1]), (std::vector<double>{20, 36, 60}));
  }
  EXPECT_EQ(model.compile().outputs()[1].shape[0].formula, "m");
}

TEST_F(CustomOperators, AreMergedOnlyIfTheirAttributesAgree) {
  const Model model(R"((float[1, 1] x) => (a, b, c) {
      a = Polynomial<terms = [1.0, 1.0]>(x)  b = Polynomial<terms = [1.0, 2.0]>(x)  c = Polynomial(x) })");
  const Tensors outputs = model.run({tensor_of({1, 1}, {3})});
  EXPECT_EQ(values_of(outputs[0])[0], 4);
  EXPECT_EQ(values_of(outputs[1])[0], 7);
  EXPECT_EQ(values_of(outputs[2])[0], 3);
}

TEST_F(CustomOperators, FailuresNameTheNodeAndLeaveTheSessionUsable) {
  Session session(
      Model(R"((float[n, 1] x) => (y) { [poly] y = Polynomial<limit = 3, note = "below 0">(x) })").compile());
  EXPECT_TRUE(fails([&] { session.run(Tensors{tensor_of({4, 1}, {1, 1, 1, 1})}); }, kInvalidArgument,
                    {"'poly'", "too many rows"}));
  EXPECT_TRUE(fails([&] { session.run(Tensors{tensor_of({3, 1}, {1, 1, -1})}); }, kInvalidArgument,
                    {"'poly'", "below 0"}));
  EXPECT_EQ(values_of(session.run(Tensors{tensor_of({2, 1}, {5, 6})})[0]), (std::vector<double>{5, 6}));
  EXPECT_EQ(session.run(Tensors{tensor_of({0, 1}, {})})[0].shape(), (Shape{0, 1}));
}

TEST_F(CustomOperators, NodesThatDoNotSuitAreRefused) {
  const auto compiling = [](const std::string& graph) { return [graph] { Model(graph).compile(); }; };
  EXPECT_TRUE(
      fails(compiling("(float[2] x) => (y) { [p] y = Polynomial(x) }"), kInvalidModel, {"'p'", "a matrix"}));
  EXPECT_TRUE(
      fails(compiling("(float[2, 2] x) => (y) { y = Polynomial<degree = 1>(x) }"), kUnsupported, {"degree"}));
  EXPECT_TRUE(fails(compiling("(float[2, 2] x) => (y) { y = Polynomial<limit = 1.5>(x) }"), kInvalidModel,
                    {"limit"}));
}

TEST_F(CustomOperators, MayThrowAnything) {
  CustomOperator custom = polynomial("Rude");
  custom.run = [](const KernelCall&, int64_t) { throw 7; };
  register_operator(custom);
  const Model model("(float[1, 1] x) => (y) { [rude] y = Rude(x) }");
  EXPECT_TRUE(
      fails([&] { model.run({tensor_of({1, 1}, {1})}); }, kInvalidArgument, {"'rude'", "no std::exception"}));
}

TEST_F(CustomOperators, NeedANameOfTheirOwnAndBothFunctions) {
  EXPECT_TRUE(
      fails([] { register_operator(polynomial("Polynomial")); }, kInvalidArgument, {"registered already"}));
  EXPECT_TRUE(
      fails([] { register_operator({.type = "Bare"}); }, kInvalidArgument, {"a shape rule and a kernel"}));
}

}  // namespace
}  // namespace tilefuse::test
