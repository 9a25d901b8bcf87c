#include <latch>

#include "tests/ranks/ranks.h"
#include "tilefuse/queue.h"

namespace tilefuse::test {
namespace {

using enum ElementType;
constexpr ErrorKind kRankFailure = ErrorKind::kRankFailure;

Plan reduction(const std::string& op = "sum") {
  return Model("(float[n] x) => (y) { [total] y = ai.tilefuse.AllReduce<op = \"" + op + "\">(x) }").compile();
}

Plan shifted_sum(double shift) {
  return Model("(float[n] x) => (y) <" + weight("w", tensor_of({}, {shift})) +
               "> { t = Add(x, w)  y = ai.tilefuse.AllReduce(t) }")
      .compile();
}

// Looks up rows, and then sums their product with a weight, in chunks.
Plan lookup_and_product() {
  return Model("(int64[n] ids) => (y) <" + weight("table", normal({5, 8})) + ", " +
               weight("w", normal({8, 300})) +
               "> { [lookup] x = Gather(table, ids)  p = MatMul(x, w)  y = ai.tilefuse.AllReduce(p) }")
      .compile({.comm_turns = 4});
}

Tensors ones(int64_t count, ElementType type = kFloat32) {
  return {tensor_of({count}, std::vector<double>(count, 1), type)};
}

class Failures : public testing::TestWithParam<int> {
 protected:
  static int last() { return GetParam() - 1; }
  static std::string last_rank() { return "rank " + std::to_string(last()); }
  static bool is_last(const Communicator& communicator) { return communicator.rank() == last(); }
};

TEST_P(Failures, RanksThatDisagreeOnASizeAreToldBoth) {
  const Plan plan = reduction();
  for (const int64_t odd_size : {0, 48, 100'000}) {
    on_threads(GetParam(), [&](const Communicator& communicator) {
      Session session(plan, options_for(communicator));
      EXPECT_TRUE(fails([&] { session.run(ones(is_last(communicator) ? odd_size : 64)); }, kRankFailure,
                        {"'total'", last_rank(), "[64]", "[" + std::to_string(odd_size) + "]"}));
    });
  }
}

TEST_P(Failures, RanksThatDisagreeOnAWeightRunOnlyIfTheyAllowIt) {
  const Plan usual = shifted_sum(1), odd = shifted_sum(2);
  on_threads(GetParam(), [&](const Communicator& communicator) {
    SessionOptions options = options_for(communicator);
    options.allow_different_plans = true;
    const Plan& plan = is_last(communicator) ? odd : usual;
    EXPECT_EQ(values_of(Session(plan, options).run(ones(1))[0])[0], 2 * GetParam() + 1);
    const auto insist = [&] {
      communicator.barrier();  // A slow rank may still be here when the failure comes.
      Session(plan, options_for(communicator)).run(ones(1));
    };
    EXPECT_TRUE(fails(insist, kRankFailure, {last_rank(), "another plan"}));
  });
}

TEST_P(Failures, DifferentPlansMustStillAgreeOnTheOp) {
  const Plan usual = reduction(), odd = reduction("max");
  on_threads(GetParam(), [&](const Communicator& communicator) {
    Session session(is_last(communicator) ? odd : usual, {1, communicator, true});
    EXPECT_TRUE(fails([&] { session.run(ones(4)); }, kRankFailure, {last_rank(), "sum", "max"}));
  });
}

TEST_P(Failures, DifferentPlansPairTheirCollectivesInTheOrderOfTheirFiles) {
  const auto model = [](const std::string& last) {
    return Model(
        "(float[1] a, float[1] b) => (y) { p = ai.tilefuse.AllReduce(a)  q = ai.tilefuse.AllReduce(b)  "
        "n = Neg(p)  y = " +
        last + " }");
  };
  const Model usual = model("Add(n, q)"), odd = model("Add(q, n)");
  const Tensors inputs{tensor_of({1}, {1}), tensor_of({1}, {100})};
  const std::array plans{usual.compile({.fuse = false}), odd.compile({.fuse = false}), odd.compile()};
  const std::array references{Reference(usual.path()), Reference(odd.path())};
  on_threads(GetParam(), [&](const Communicator& communicator) {
    const auto run = [&](size_t plan) {
      return values_of(Session(plans[plan], {1, communicator, true}).run(inputs)[0])[0];
    };
    EXPECT_EQ(run(is_last(communicator) ? 1 : 0), 99 * GetParam());
    EXPECT_EQ(run(is_last(communicator) ? 2 : 0), 99 * GetParam());
    EXPECT_EQ(values_of(references[is_last(communicator) ? 1 : 0].run(inputs, communicator)[0])[0],
              99 * GetParam());
  });
}

TEST_P(Failures, ABadOptionEndsAllRanks) {
  const Plan plan = reduction();
  on_threads(GetParam(), [&](const Communicator& communicator) {
    EXPECT_TRUE(fails([&] { Session(plan, {is_last(communicator) ? -1 : 1, communicator}).run(ones(1)); },
                      is_last(communicator) ? ErrorKind::kInvalidArgument : kRankFailure, {"threads is -1"}));
  });
}

TEST_P(Failures, AFailedStepEndsAllRanksForGood) {
  const Plan plan = lookup_and_product();
  on_threads(GetParam(), [&](const Communicator& communicator) {
    Session session(plan, options_for(communicator));
    const Tensors ids{tensor_of({2}, {1, is_last(communicator) ? 99.0 : 2.0}, kInt64)};
    EXPECT_TRUE(fails([&] { session.run(ids); },
                      is_last(communicator) ? ErrorKind::kInvalidArgument : kRankFailure,
                      {"'lookup'", "99"}));
    EXPECT_TRUE(fails([&] { session.run(ones(2, kInt64)); }, kRankFailure, {last_rank() + " failed", "99"}));
  });
}

TEST_P(Failures, ARefusedInputEndsAllRanks) {
  const Plan plan = reduction();
  on_threads(GetParam(), [&](const Communicator& communicator) {
    Session session(plan, options_for(communicator));
    EXPECT_TRUE(fails([&] { session.run(ones(4, is_last(communicator) ? kInt32 : kFloat32)); },
                      is_last(communicator) ? ErrorKind::kInvalidArgument : kRankFailure, {"'x'", "int32"}));
  });
}

TEST_P(Failures, ARankThatStallsIsNamedAndLearnsOfItLater) {
  const Plan plan = lookup_and_product();
  // All others must have come before the deadline, or they would be named too.
  std::latch ready(last()), given_up(last());
  const auto body = [&](const Communicator& communicator) {
    Session session(plan, options_for(communicator));
    is_last(communicator) ? given_up.wait() : ready.arrive_and_wait();
    EXPECT_TRUE(
        fails([&] { session.run(ones(2, kInt64)); }, kRankFailure, {last_rank() + " stalled", "0.1 s"}));
    if (!is_last(communicator)) given_up.count_down();
  };
  on_threads(GetParam(), body, {.timeout_seconds = 0.1});
}

TEST_P(Failures, ARankThatHasGoneIsNotWaitedFor) {
  const Plan plan = reduction();
  on_threads(GetParam(), [&](const Communicator& communicator) {
    if (is_last(communicator)) return;
    EXPECT_TRUE(fails([&] { Session(plan, options_for(communicator)).run(ones(100'000)); }, kRankFailure,
                      {last_rank() + " has finished"}));
  });
}

TEST_P(Failures, ARunThatAQueueSkipsEndsTheOtherRanks) {
  const Plan plan = reduction();
  on_threads(GetParam(), [&](const Communicator& communicator) {
    Session session(plan, options_for(communicator));
    const Capture capture = session.capture(ones(4), ones(4));
    Queue queue;
    if (is_last(communicator)) queue.call([] { throw Error(ErrorKind::kIo, "no more data"); });
    const Event done = queue.replay(capture);
    EXPECT_TRUE(is_last(communicator) ? fails([&] { done.wait(); }, ErrorKind::kIo, {"no more data"})
                                      : fails([&] { done.wait(); }, kRankFailure, {last_rank(), "skipped"}));
  });
}

// The ranks that are ended let go of their tensors at once, while others may still be copying from them.
TEST_P(Failures, AnAbortMayComeAtAnyMoment) {
  const Plan plan = lookup_and_product();
  for (int runs = 0; runs < 20; ++runs) {
    on_threads(GetParam(), [&](const Communicator& communicator) {
      Session session(plan, options_for(communicator));
      Queue interrupter;
      const auto run_for_ever = [&] {
        for (int turn = 0;; ++turn) {
          if (is_last(communicator) && turn == runs)
            interrupter.call([&] { communicator.abort("interrupted"); });
          session.run(ones(70, kInt64));
        }
      };
      EXPECT_TRUE(fails(run_for_ever, kRankFailure, {last_rank() + " failed: interrupted"}));
    });
  }
}

INSTANTIATE_TEST_SUITE_P(OnRanks, Failures, testing::Values(2, 3, 8), testing::PrintToStringParamName());

TEST(Communicator, RefusesNumbersThatMakeNoSense) {
  constexpr ErrorKind kInvalid = ErrorKind::kInvalidArgument;
  EXPECT_TRUE(fails([] { Communicator::for_threads(0); }, kInvalid, {"ranks is 0"}));
  EXPECT_TRUE(fails([] { Communicator::for_threads(257); }, kInvalid, {"257"}));
  EXPECT_TRUE(fails([] { Communicator::for_threads(2, {.timeout_seconds = 0}); }, kInvalid, {"timeout"}));
}

TEST(Communicator, GathersBytesOfAnyLengthInRankOrder) {
  on_threads(3, [](const Communicator& communicator) {
    EXPECT_EQ(communicator.all_gather(std::string(communicator.rank(), 'x')), (Strings{"", "x", "xx"}));
  });
}

TEST(Communicator, OfOneRankOutlivesAFailedRun) {
  Session session(reduction(), options_for(Communicator::for_threads(1).front()));
  EXPECT_TRUE(fails([&] { session.run(ones(1, kInt32)); }, ErrorKind::kInvalidArgument, {"'x'"}));
  EXPECT_EQ(values_of(session.run(ones(1))[0])[0], 1);
}

}  // namespace
}  // namespace tilefuse::test
