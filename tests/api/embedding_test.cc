#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/task_arena.h>

#include <future>

#include "tests/testing.h"

namespace tilefuse::test {
namespace {

using enum ErrorKind;

const char* const kExternal =
    R"((float[2] x) => (y) <float[2] w = ["location" : "w.bin"]> { y = Add(x, w) })";

TEST(Embedding, ExternalDataMayLieInAnotherFolderOrInMemory) {
  const Model model(kExternal);
  const Tensor weight = tensor_of({2}, {10, 20});
  const Folder folder;
  folder.write("data/w.bin", bytes_of(weight));
  const Tensors inputs{tensor_of({2}, {1, 2})};
  for (const ModelOptions& options :
       {ModelOptions{.data_folder = folder / "data"}, ModelOptions{.data_files = {{"w.bin", weight}}}})
    EXPECT_EQ(values_of(Session(model.compile({options})).run(inputs)[0]), (std::vector<double>{11, 22}));
}

TEST(Embedding, OutputsAreAskedForOnceTheirShapesAreKnown) {
  for (const char* graph :
       {"(float[n] x) => (y) { y = Abs(x) }",
        "(float[n] x) => (y) { on = Cast<to = 9>(x)  kept = Compress(x, on)  y = Abs(kept) }"}) {
    Session session(Model(graph).compile());
    const Tensors inputs{tensor_of({2}, {-3, 4})};
    EXPECT_TRUE(fails([&] { session.run_allocating(inputs, {}); }, kInvalidArgument, {"empty"}));
    EXPECT_TRUE(fails([&] { session.run_allocating(inputs, [](size_t, auto) { return nullptr; }); },
                      kInvalidArgument, {"null"}));
    std::vector<float> y;
    session.run_allocating(inputs, [&](size_t, std::span<const int64_t> shape) {
      y.resize(shape[0]);
      return y.data();
    });
    EXPECT_EQ(y, (std::vector<float>{3, 4}));
  }
}

TEST(Embedding, ManyThreadsShareAPlanAndLeaveTheHostsTbbAlone) {
  const Model model("(float[n, 64] x) => (y) <" + weight("w", normal({64, 96})) + "> { y = MatMul(x, w) }");
  const auto settings = [] {
    return std::pair(tbb::global_control::active_value(tbb::global_control::max_allowed_parallelism),
                     tbb::this_task_arena::max_concurrency());
  };
  const auto before = settings();
  const Plan plan = model.compile();
  std::vector<std::pair<Tensor, std::future<Tensors>>> runs;
  for (int threads = 1; threads <= 6; ++threads) {
    const Tensors inputs{normal({int64_t{50} * threads, 64})};
    runs.emplace_back(model.reference(inputs)[0], std::async(std::launch::async, [=] {
                        Session session(plan, {.threads = threads});
                        for (int run = 0; run < 20; ++run) session.run(inputs);
                        return session.run(inputs);
                      }));
  }
  const Session alive(plan, {.threads = 5});
  EXPECT_EQ(settings(), before);
  for (auto& [expected, outputs] : runs) EXPECT_TRUE(is_close(outputs.get()[0], expected));
}

}  // namespace
}  // namespace tilefuse::test
