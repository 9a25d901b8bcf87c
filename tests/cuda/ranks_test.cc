// With a GPU for each rank these go over NCCL, and otherwise by the host. Under mpirun each process is a
// rank.
#include "tests/ranks/ranks.h"

#include <cmath>

#include "tests/cuda/gpu.h"

namespace tilefuse::test {
namespace {

using enum ElementType;
using Ranks = OnGpu;

// Each rank's outputs must be those of the same ranks on the CPU.
void expect_as_on_cpu(const Model& model, const CompileOptions& options, int ranks,
                      const std::function<Tensors()>& draw, double tolerance) {
  std::vector<Tensors> inputs(ranks);
  std::ranges::generate(inputs, draw);
  const Plan on_cpu = model.compile(options);
  const Plan on_gpu = model.compile(for_gpu(options));
  ASSERT_EQ(steps_on_host(on_gpu), Strings());
  on_ranks(ranks, [&](const Communicator& communicator) {
    const Tensors& own = inputs[on_cpu.ranks() > 1 ? 0 : communicator.rank()];
    const Tensors expected = Session(on_cpu, options_for(communicator)).run(own);
    Session session(on_gpu, options_for(communicator));
    const Tensors actual = run_on_gpu(session, own);
    for (size_t i = 0; i < actual.size(); ++i) {
      EXPECT_TRUE(is_close(actual[i], expected[i], tolerance))
          << "output " << i << " of " << ranks << " ranks";
      EXPECT_TRUE(communicator.all_gather(bytes_of(actual[i])).front() == bytes_of(actual[i]));
    }
  });
}

TEST_F(Ranks, EveryReductionHasTheValuesOfTheCpu) {
  std::string ports;
  std::string outputs;
  std::string nodes;
  constexpr std::array kTypes{kFloat32, kFloat16, kBfloat16, kInt8, kInt32, kInt64};
  for (const ElementType type : kTypes) {
    ports += fmt::format("{0}[n] x_{0}, ", onnx_type(type));
    for (const char* op : {"sum", "prod", "max", "min"}) {
      outputs += fmt::format("{}_{}, ", op, onnx_type(type));
      nodes += fmt::format(R"({0}_{1} = ai.tilefuse.AllReduce<op = "{0}">(x_{1}) )", op, onnx_type(type));
    }
  }
  // The last is long enough to be reduced in shares.
  const Model model(
      fmt::format("({}float[m] z) => ({}y) {{ {} y = ai.tilefuse.AllReduce(z) }}", ports, outputs, nodes));
  for (const int ranks : world_sizes()) {
    expect_as_on_cpu(
        model, {}, ranks,
        [&] {
          Tensors inputs;
          for (const ElementType type : kTypes)
            inputs.push_back(with(normal({37}, type, 60), {{random_below(37), is_float(type) ? NAN : 0}}));
          inputs.push_back(normal({100'003}));
          return inputs;
        },
        0);
  }
}

TEST_F(Ranks, AMatmulIsReducedInChunks) {
  const std::string constants = weight("w", normal({64, 24})) + ", " + weight("b", normal({24}));
  const Model model(fmt::format(R"((float[2, m, 64] x, float[64, 24] v) => (y, z) <{}> {{
      p = MatMul(x, w)  s = ai.tilefuse.AllReduce(p)  t = Add(s, b)  y = LeakyRelu(t)  q = MatMul(x, v)  z = ai.tilefuse.AllReduce(q) }})",
                                constants));
  ASSERT_EQ(model.steps(), Strings(2, "MatMulAllReduce"));
  for (const int ranks : world_sizes()) {
    for (const CompileOptions& options :
         {CompileOptions{.comm_turns = 3}, {.quantize = {"int4"}, .comm_turns = 50}})
      expect_as_on_cpu(
          model, options, ranks, [] { return Tensors{normal({2, 5, 64}), normal({64, 24})}; }, 1e-5);
  }
}

TEST_F(Ranks, ATensorParallelModelReducesAndGathers) {
  const Model model(
      fmt::format("(float[m, 32] x) => (y) <{}, {}, {}> {{ p = MatMul(x, up)  a = Relu(p)  h = MatMul(a, "
                  "down)  s = Softmax(h)  y = MatMul(s, head) }}",
                  weight("up", normal({32, 128}, kFloat32, 0.1)),
                  weight("down", normal({128, 32}, kFloat32, 0.1)), weight("head", normal({32, 150}))));
  for (const int ranks : world_sizes()) {
    const CompileOptions options{.tensor_parallel = ranks, .comm_turns = 2};
    ASSERT_TRUE(ranks == 1 || std::ranges::contains(model.steps(false, options), "AllGather"));
    for (const int64_t rows : {3, 7})
      expect_as_on_cpu(model, options, ranks, [=] { return Tensors{normal({rows, 32})}; }, 1e-5);
  }
}

using RanksAsThreads = OnGpu;

TEST_F(RanksAsThreads, ThatDisagreeAllGetAnError) {
  const Plan plan = Model("(float[n] x) => (y) { y = ai.tilefuse.AllReduce(x) }").compile(for_gpu());
  on_threads(2, [&](const Communicator& communicator) {
    Session session(plan, options_for(communicator));
    const Tensors inputs{Tensor(kFloat32, {4 + communicator.rank()})};
    EXPECT_TRUE(fails([&] { session.run(inputs); }, ErrorKind::kRankFailure,
                      {"disagree", "float32[4]", "float32[5]"}));
  });
}

TEST_F(RanksAsThreads, RunAgainAfterAFailure) {
  const Model model(fmt::format(
      "(int64[n] i) => (y) <{}, {}, {}> {{ x = Gather(table, i)  p = MatMul(x, up)  a = Relu(p)  y = "
      "MatMul(a, down) }}",
      weight("table", normal({5, 32})), weight("up", normal({32, 64})), weight("down", normal({64, 32}))));
  Session session(model.compile(for_gpu({.tensor_parallel = 2})));
  const Tensors good{tensor_of({1}, {4}, kInt64)};
  for (int turn = 0; turn < 2; ++turn) {
    EXPECT_TRUE(is_close(run_on_gpu(session, good)[0], model.reference(good)[0]));
    EXPECT_TRUE(fails([&] { session.run(Tensors{tensor_of({1}, {5}, kInt64)}); }, ErrorKind::kInvalidArgument,
                      {"index 5"}));
  }
}

}  // namespace
}  // namespace tilefuse::test
