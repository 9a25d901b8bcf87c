#include <atomic>
#include <thread>

#include "tests/allocations.h"
#include "tests/testing.h"

namespace tilefuse::test {
namespace {

using enum ElementType;
constexpr ErrorKind kInvalidArgument = ErrorKind::kInvalidArgument;

class Sessions : public testing::Test {
 protected:
  static Tensors inputs(int64_t batch, int64_t length) {
    return {normal({batch, length, 256}),
            tensor_of({batch, length}, std::vector<double>(batch * length, 1), kInt64)};
  }

  static const Plan& plan() {
    static const Plan layer = compile(TILEFUSE_SOURCE_DIR "/models/encoder_layer.onnxtxt");
    return layer;
  }
};

TEST_F(Sessions, OnePlanServesChangingShapesAndAddresses) {
  const Reference reference(TILEFUSE_SOURCE_DIR "/models/encoder_layer.onnxtxt");
  Session session(plan());
  Tensors kept;  // So that each run has new addresses.
  for (const auto& [batch, length] : {std::pair{1, 3}, {1, 3}, {3, 1}, {2, 33}, {0, 4}, {2, 0}, {1, 3}}) {
    const Tensors in = inputs(batch, length);
    kept.insert(kept.end(), {in[0], in[1], session.run(in)[0]});
    EXPECT_TRUE(is_close(kept.back(), reference.run(in)[0]));
  }
}

TEST_F(Sessions, AWarmRunAllocatesNothingEvenAsShapesChange) {
  Session session(plan());
  const Tensors large = inputs(2, 40), small = inputs(1, 7);
  const Tensors large_out = session.run(large), small_out = session.run(small);
  if (!kCountsAllocations) GTEST_SKIP() << "allocations are not counted under the sanitizers";

  const int64_t before = allocations();
  for (int i = 0; i < 3; ++i) {
    session.run(large, large_out);
    session.run(small, small_out);
  }
  EXPECT_EQ(allocations(), before);
}

TEST_F(Sessions, AWarmRunOfQuantizedProductsAllocatesNothing) {
  const Model model("(float[m, 64] x) => (y) <" + weight("w", normal({64, 40})) + "> { y = MatMul(x, w) }");
  const Tensors many{normal({30, 64})}, one{normal({1, 64})};
  for (const Activations activations : {Activations::kFloat, Activations::kInt8}) {
    Session session(model.compile({.quantize = {.format = "mxfp4", .activations = activations}}));
    const Tensors many_out = session.run(many), one_out = session.run(one);
    if (!kCountsAllocations) GTEST_SKIP() << "allocations are not counted under the sanitizers";

    const int64_t before = allocations();
    session.run(many, many_out);
    session.run(one, one_out);
    EXPECT_EQ(allocations(), before);
  }
}

TEST_F(Sessions, ManyShareOnePlanFromManyThreads) {
  const Tensors in = inputs(2, 20);
  const std::string expected = bytes_of(Session(plan(), {.threads = 1}).run(in)[0]);
  std::atomic<int> right = 0;
  {
    std::vector<std::jthread> threads;
    for (int i = 1; i <= 4; ++i) {
      threads.emplace_back([&, i] {
        Session session(plan(), {.threads = i});
        for (int turn = 0; turn < 5; ++turn) right += bytes_of(session.run(in)[0]) == expected;
      });
    }
  }
  EXPECT_EQ(right, 20);
}

TEST_F(Sessions, WrongTensorsAreNamed) {
  Session session(plan());
  const Tensors in = inputs(1, 2);
  const auto run = [&](const Tensors& given) { return [&session, given] { session.run(given); }; };
  EXPECT_TRUE(fails(run({in[0]}), kInvalidArgument, {"2 inputs", "given 1"}));
  EXPECT_TRUE(fails(run({normal({1, 2, 255}), in[1]}), kInvalidArgument, {"'x'", "255", "256"}));
  EXPECT_TRUE(fails(run({normal({2, 256}), in[1]}), kInvalidArgument, {"'x'", "[2, 256]"}));
  EXPECT_TRUE(fails(run({in[0], in[1].cast(kBool)}), kInvalidArgument, {"'mask'", "bool", "int64"}));
  EXPECT_TRUE(fails([&] { session.run(in, Tensors{normal({1, 3, 256})}); }, kInvalidArgument,
                    {"'y'", "[1, 2, 256]"}));
  EXPECT_TRUE(fails([&] { session.run(in, Tensors{in[0]}); }, kInvalidArgument, {"'y'", "overlaps"}));
  EXPECT_TRUE(fails([] { Tensor::borrow(kFloat32, {1}, nullptr); }, kInvalidArgument, {"null"}));
  EXPECT_TRUE(fails([] { Tensor(kFloat32, {-1}); }, kInvalidArgument, {"negative"}));
  EXPECT_TRUE(fails([] { Session(plan(), {.threads = -1}); }, kInvalidArgument, {"threads"}));
}

TEST(Session, IsUsableAfterAFailureOnAnyThread) {
  Session session(
      Model("(float[5, 4096] table, int64[64] ids) => (y) { [embed] y = Gather(table, ids) }").compile());
  const Tensors in{normal({5, 4096}), tensor_of({64}, std::vector<double>(64, 4), kInt64)};
  const std::string expected = bytes_of(session.run(in)[0]);
  for (const size_t position : {0, 63}) {
    in[1].elements<int64_t>()[position] = 50257;
    EXPECT_TRUE(fails([&] { session.run(in); }, kInvalidArgument, {"'embed'", "50257"}));
    in[1].elements<int64_t>()[position] = 4;
    EXPECT_TRUE(bytes_of(session.run(in)[0]) == expected);
  }
}

// Under UBSan, this shows that the parts of a view without memory have no address either.
TEST(Report, BindsAConcatWithoutMemory) {
  const Plan plan = Model("(float[n] x) => (y) { y = Concat<axis = 0>(x, x) }").compile();
  EXPECT_EQ(plan.report({{"n", 3}}).steps.at(0).output_bytes, 24);
}

TEST(Session, AnIntermediateThatIsTooLargeIsAnError) {
  Session session(Model(R"((float[a, 1, 1] x, float[b, 1] y, float[c] z) => (total) {
    p = Add(x, y)  [cube] q = Add(p, z)  total = ReduceMax(q) })")
                      .compile());
  constexpr int64_t kLong = 1 << 16;
  EXPECT_TRUE(fails([&] { session.run(Tensors{normal({kLong, 1, 1}), normal({kLong, 1}), normal({kLong})}); },
                    ErrorKind::kOutOfMemory, {"'cube'", "bytes"}));
  EXPECT_EQ(values_of(session.run(
                Tensors{tensor_of({1, 1, 1}, {1}), tensor_of({1, 1}, {2}), tensor_of({1}, {3})})[0]),
            std::vector<double>{6});
}

TEST(InPlace, AdvanceStepMayReplaceInputsThatNothingElseStillReads) {
  const auto model = [](const std::string& output) {
    return Model(
        "(int64[1] tokens, int64[1] sampled, int64[1] positions, int64[1] lengths, int64[1] slots, int64[1, "
        "3] tables)"
        " => (t, p, l, s, more) { t, p, l, s = ai.tilefuse.AdvanceStep<block_size = 2>(tokens, sampled, "
        "positions,"
        " lengths, slots, tables) more = " +
        output + " }");
  };
  Tensors inputs;
  for (const double value : {0, 9, 0, 1, 0}) inputs.push_back(tensor_of({1}, {value}, ElementType::kInt64));
  inputs.push_back(tensor_of({1, 3}, {4, 7, 5}, ElementType::kInt64));
  Tensors outputs{inputs[0], inputs[2], inputs[3], inputs[4], Tensor(ElementType::kInt64, {1})};

  Session session(model("Neg(l)").compile());
  const Capture capture = session.capture(inputs, outputs);
  for (const double slot : {9, 14, 15, 10}) {
    capture.replay();
    EXPECT_EQ(values_of(inputs[4]), std::vector{slot});
  }
  EXPECT_EQ(values_of(outputs[4]), std::vector{-5.0});

  EXPECT_TRUE(fails([&] { Session(model("Sub(l, lengths)").compile()).run(inputs, outputs); },
                    ErrorKind::kInvalidArgument, {"'l'", "overlaps"}));
  EXPECT_TRUE(fails([&] { Session(model("Neg(l)").compile({.tensor_parallel = 2})).run(inputs, outputs); },
                    ErrorKind::kInvalidArgument, {"cannot share"}));
  outputs[1] = inputs[1];
  EXPECT_TRUE(fails([&] { session.run(inputs, outputs); }, ErrorKind::kInvalidArgument, {"'p'", "overlaps"}));
}

}  // namespace
}  // namespace tilefuse::test
