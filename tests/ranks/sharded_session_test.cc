// A session without a communicator runs all the ranks of a tensor-parallel plan.
#include <set>

#include "tests/allocations.h"
#include "tests/ranks/ranks.h"

namespace tilefuse::test {
namespace {

class ShardedSession : public testing::TestWithParam<int> {
 protected:
  static Tensors ids(const std::vector<double>& values) {
    return {tensor_of({std::ssize(values)}, values, ElementType::kInt64)};
  }

  const Model model{"(int64[n] ids) => (y) <" + weight("table", normal({5, 24})) + ", " +
                    weight("up", normal({24, 100})) + ", " + weight("down", normal({100, 40})) + ", " +
                    weight("head", normal({40, 130})) +
                    R"(> { [lookup] x = Gather(table, ids)  h = MatMul(x, up)  a = Relu(h)
                           z = MatMul(a, down)  y = MatMul(z, head) })"};
  const Plan plan = model.compile({.tensor_parallel = GetParam(), .comm_turns = 2});
};

TEST_P(ShardedSession, ServesChangingShapesAndOutlivesFailures) {
  Session session(plan, options_for({}));
  for (const Tensors& inputs : {ids({1}), ids({0, 4, 2, 2, 3}), ids({}), ids({3, 1})}) {
    EXPECT_TRUE(is_close(session.run(inputs)[0], model.reference(inputs)[0]));
    EXPECT_TRUE(fails([&] { session.run(ids({1, 99})); }, ErrorKind::kInvalidArgument, {"'lookup'", "99"}));
  }
}

TEST_P(ShardedSession, GivesTheBitsOfSeparateRanks) {
  const Tensors inputs = ids({0, 4, 2});
  const std::string expected = bytes_of(Session(plan, options_for({})).run(inputs)[0]);
  on_threads(GetParam(), [&](const Communicator& communicator) {
    EXPECT_TRUE(bytes_of(Session(plan, options_for(communicator)).run(inputs)[0]) == expected);
  });
}

TEST_P(ShardedSession, CanBeCaptured) {
  Session session(plan, options_for({}));
  const Tensors inputs = ids({0, 0}), outputs = session.allocate_outputs(inputs);
  const Capture capture = session.capture(inputs, outputs);
  for (int64_t id = 0; id < 5; ++id) {
    inputs[0].elements<int64_t>()[1] = id;
    const int64_t before = allocations();
    capture.replay();
    EXPECT_EQ(allocations(), before);
    EXPECT_TRUE(is_close(outputs[0], model.reference(inputs)[0]));
  }
}

TEST_P(ShardedSession, TracesAllItsRanks) {
  Session session(plan, options_for({}));
  const Tensors inputs = ids({1});
  std::set<int> senders;
  for (const TraceSpan& span : session.trace(inputs, session.allocate_outputs(inputs))) {
    if (span.track == "communication queue") senders.insert(span.rank);
  }
  EXPECT_EQ(senders.size(), GetParam());
}

TEST_P(ShardedSession, RefusesAnotherNumberOfRanks) {
  on_threads(GetParam() + 1, [&](const Communicator& communicator) {
    EXPECT_TRUE(fails([&] { Session(plan, options_for(communicator)); }, ErrorKind::kInvalidArgument,
                      {"for " + std::to_string(GetParam()), "on " + std::to_string(GetParam() + 1)}));
  });
}

INSTANTIATE_TEST_SUITE_P(OnRanks, ShardedSession, testing::Values(2, 3, 8),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace tilefuse::test
