#include <thread>

#include "tests/cuda/gpu.h"
#include "tests/ranks/ranks.h"
#include "tilefuse/gpu_memory.h"
#include "tilefuse/queue.h"

namespace tilefuse::test {
namespace {

using enum ElementType;
using Sessions = OnGpu;
using Large = OnGpu;

// A convolution, which the CPU runs, between two matmuls.
Model mixed_model() {
  return Model(
      fmt::format("(float[n, 4, 16] x) => (y, p) <{}, {}> {{ p = MatMul(x, w) c = Conv<pads = [1, 1]>(p, k) "
                  "q = MatMul(c, w) y = Add(q, p) }}",
                  weight("w", normal({16, 16})), weight("k", normal({4, 4, 3}))));
}

TEST_F(Sessions, OneSessionFollowsChangingShapesAcrossBothSides) {
  const Model model = mixed_model();
  const Folder folder;
  model.compile(for_gpu()).save(folder / "model.plan");
  Session session(Plan::load(folder / "model.plan"));
  for (const int64_t batch : {1, 9, 0, 2, 40, 1}) {
    const Tensors inputs{normal({batch, 4, 16})};
    const Tensors expected = model.reference(inputs);
    const Tensors actual = run_on_gpu(session, inputs);
    for (const size_t i : {0, 1}) ASSERT_TRUE(is_close(actual[i], expected[i])) << batch;
  }
}

TEST_F(Sessions, ACaptureReadsWhatItsInputsHoldNow) {
  const Model model = mixed_model();
  const Tensors inputs{normal({3, 4, 16})};
  const Tensors outputs = model.reference(inputs);
  const Capture capture = Session(model.compile(for_gpu())).capture(inputs, outputs);
  Queue queue;
  for (int turn = 0; turn < 4; ++turn) {
    copy_into(inputs[0], normal({3, 4, 16}));
    queue.replay(capture).wait();
    ASSERT_TRUE(is_close(outputs[0], model.reference(inputs)[0])) << turn;
  }
}

Tensor copy_on(const GpuMemory& gpu, const Tensor& tensor) {
  Tensor copy = gpu.allocate(tensor.type(), tensor.shape());
  gpu.copy(tensor, copy);
  return copy;
}

Tensor copy_from(const GpuMemory& gpu, const Tensor& tensor) {
  Tensor copy(tensor.type(), tensor.shape());
  gpu.copy(tensor, copy);
  return copy;
}

// The CPU reads x and writes c. Only the GPU touches z and y.
Model model_for_both_sides() {
  return Model(fmt::format(
      "(float[n, 4, 5] x, float[n, 4, 5] z) => (c, y) <{}> {{ c = ConvTranspose<pads = [1, 1]>(x, k) "
      "y = Mul(z, z) }}",
      weight("k", normal({4, 4, 3}))));
}

TEST_F(Sessions, EachTensorMayLieInEitherMemory) {
  const GpuMemory gpu;
  const Model model = model_for_both_sides();
  Session session(model.compile(for_gpu()));
  // Each choice comes often enough in a row for a graph to be replayed on new addresses.
  for (int turn = 0; turn < 3 * 16; ++turn) {
    Tensors all{normal({3, 4, 5}), normal({3, 4, 5}), normal({3, 4, 5}), normal({3, 4, 5})};
    const Tensors expected = model.reference({all[0], all[1]});
    for (size_t i = 0; i < all.size(); ++i) {
      if ((turn / 3 >> i & 1) != 0) all[i] = copy_on(gpu, all[i]);
    }
    session.run(std::span(all).first(2), std::span(all).last(2));
    for (const size_t i : {0, 1}) ASSERT_TRUE(is_close(copy_from(gpu, all[2 + i]), expected[i])) << turn;
  }
}

TEST_F(Sessions, ACaptureReadsAndWritesTheGpusMemory) {
  const GpuMemory gpu;
  const Model model = model_for_both_sides();
  Tensors all;
  for (int i = 0; i < 4; ++i) all.push_back(gpu.allocate(kFloat32, {2, 4, 5}));
  const Capture capture =
      Session(model.compile(for_gpu())).capture(std::span(all).first(2), std::span(all).last(2));
  for (int turn = 0; turn < 3; ++turn) {
    const Tensors inputs{normal({2, 4, 5}), normal({2, 4, 5})};
    for (const size_t i : {0, 1}) gpu.copy(inputs[i], all[i]);
    capture.replay();
    for (const size_t i : {0, 1})
      ASSERT_TRUE(is_close(copy_from(gpu, all[2 + i]), model.reference(inputs)[i]));
  }
  EXPECT_TRUE(fails([&] { gpu.copy(normal({3}), all[0]); }, ErrorKind::kInvalidArgument, {"float32[3]"}));
}

TEST_F(Sessions, SizesFromDataInTheGpusMemory) {
  const GpuMemory gpu;
  const Model model("(float[9] x) => (where) { where = NonZero(x) }");
  const Tensor x = integers({9}, 0, 1, kFloat32);
  std::optional<Tensor> where;
  Session(model.compile(for_gpu()))
      .run_allocating(Tensors{copy_on(gpu, x)}, [&](size_t, std::span<const int64_t> shape) {
        return where.emplace(gpu.allocate(kInt64, {shape.begin(), shape.end()})).bytes().data();
      });
  EXPECT_EQ(values_of(copy_from(gpu, where.value())), values_of(model.reference({x})[0]));
}

TEST_F(Sessions, ThreadsShareAPlan) {
  const Model model = mixed_model();
  const Plan plan = model.compile(for_gpu());
  const Tensors inputs{normal({5, 4, 16})};
  const Tensor expected = model.reference(inputs)[0];
  std::vector<std::jthread> threads;
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([&] {
      Session session(plan, {.threads = 1});
      EXPECT_TRUE(is_close(run_on_gpu(session, inputs)[0], expected));
    });
  }
}

TEST_F(Sessions, BodiesOfLoopsAndSizesFromData) {
  const Model model(fmt::format(R"((float[2, 8] x, int64 turns) => (y, where) <bool yes = {{1}}, {}> {{
      y = Loop(turns, yes, x) <body = turn (int64 i, bool go, float[2, 8] h) => (bool on, float[2, 8] next) {{ on = Identity(go) p = MatMul(h, w) next = Tanh(p) }}>
      r = Relu(y) where = NonZero(r) }})",
                                weight("w", normal({8, 8}))));
  Session session(model.compile(for_gpu()));
  for (const double turns : {4, 0, 1}) {
    const Tensors inputs{normal({2, 8}), tensor_of({}, {turns}, kInt64)};
    const Tensors expected = model.reference(inputs);
    const Tensors actual = run_on_gpu(session, inputs);
    for (const size_t i : {0, 1}) ASSERT_TRUE(is_close(actual[i], expected[i])) << turns;
  }
}

TEST_F(Sessions, ARefusedValueNamesItsNodeAndTheSessionGoesOn) {
  const Model model("(int64[4] x, int64[n] i) => (y) { [pick] g = Gather(x, i) [share] y = Div(g, i) }");
  Session session(model.compile(for_gpu()));
  const auto run = [&](double index) {
    return session.run(Tensors{tensor_of({4}, {10, 20, 30, 40}, kInt64), tensor_of({1}, {index}, kInt64)});
  };
  for (int turn = 0; turn < 2; ++turn) {
    EXPECT_TRUE(fails([&] { run(-5); }, ErrorKind::kInvalidArgument,
                      {"'pick'", "index -5 is out of range for an axis of size 4"}));
    EXPECT_TRUE(fails([&] { run(0); }, ErrorKind::kInvalidArgument, {"'share'", "division by zero"}));
    for (int again = 0; again < 3; ++again) EXPECT_EQ(values_of(run(2)[0]).front(), 15);
  }
}

TEST_F(Sessions, TooLittleMemoryIsAnErrorAndTheSessionGoesOn) {
  const Model model("(float[m, 1] a, float[1, m] b) => (y) { p = MatMul(a, b) y = ReduceMax(p) }");
  Session session(model.compile(for_gpu()));
  const int64_t huge = 1 << 20;
  EXPECT_TRUE(fails([&] { session.run(Tensors{Tensor(kFloat32, {huge, 1}), Tensor(kFloat32, {1, huge})}); },
                    ErrorKind::kOutOfMemory, {"cannot allocate", "on GPU 0"}));
  const Tensors inputs{normal({3, 1}), normal({1, 3})};
  EXPECT_TRUE(is_close(session.run(inputs)[0], model.reference(inputs)[0]));
}

TEST_F(Sessions, ATraceHasEveryStepInOrder) {
  const Plan plan = mixed_model().compile(for_gpu());
  Session session(plan, {.threads = 1});
  const Tensors inputs{normal({3, 4, 16})};
  std::vector<TraceSpan> spans = session.trace(inputs, session.allocate_outputs(inputs));
  std::erase_if(spans, [](const TraceSpan& span) { return span.track != "compute queue"; });
  ASSERT_EQ(spans.size(), plan.report().steps.size());
  for (size_t i = 0; i < spans.size(); ++i) EXPECT_TRUE(spans[i].step == i && spans[i].begin <= spans[i].end);
}

TEST_F(Large, TransfersOfManyMegabytes) {
  const Model model("(float[n] x) => (y) { y = Neg(x) }");
  const Tensors inputs{normal({3'000'001})};
  EXPECT_TRUE(gives(model.compile(for_gpu()), inputs, model.run(inputs), 0));
}

}  // namespace
}  // namespace tilefuse::test
