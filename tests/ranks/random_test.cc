// Draws in captures and on ranks. These run on threads, and also under mpirun.
#include <set>

#include "tests/ranks/ranks.h"

namespace tilefuse::test {
namespace {

Plan noise() { return Model("() => (y) { y = RandomUniform<shape = [100]>() }").compile(); }

TEST(Draws, ReplaysAndRunsTakeTurnsInOneSeries) {
  const Plan plan = noise();
  Session alone(plan, {.threads = 1, .seed = 5});
  Session session(plan, {.threads = 1, .seed = 5});
  const Tensors outputs = session.allocate_outputs({});
  const std::array captures{session.capture({}, outputs), session.capture({}, outputs)};
  std::set<std::string> seen;
  for (const int which : {0, 0, 1, -1, 0}) {
    which < 0 ? session.run({}, outputs) : captures[which].replay();
    EXPECT_EQ(bytes_of(outputs[0]), bytes_of(alone.run({})[0]));
    EXPECT_TRUE(seen.insert(bytes_of(outputs[0])).second);
  }
}

TEST(Draws, RanksWithoutASeedAgreeInEachReplay) {
  const Plan plan = noise();
  for (const int ranks : world_sizes()) {
    on_ranks(ranks, [&](const Communicator& communicator) {
      Session session(plan, options_for(communicator));
      const Tensors outputs = session.allocate_outputs({});
      const Capture capture = session.capture({}, outputs);
      std::set<std::string> seen;
      for (size_t replays = 1; replays <= 3; ++replays) {
        capture.replay();
        for (const std::string& drawn : communicator.all_gather(bytes_of(outputs[0]))) seen.insert(drawn);
        EXPECT_EQ(seen.size(), replays);
      }
    });
  }
}

TEST(Draws, RanksThatShareAReferenceDrawItsSeries) {
  const Model model("() => (y) { y = RandomUniform<shape = [100]>() }");
  const Reference reference(model.path(), {}, /*seed=*/5);
  Session session(model.compile(), {.threads = 1, .seed = 5});
  const Strings expected{bytes_of(session.run({})[0]), bytes_of(session.run({})[0])};
  on_threads(3, [&](const Communicator& communicator) {
    for (const std::string& run : expected) EXPECT_EQ(bytes_of(reference.run({}, communicator)[0]), run);
  });
}

TEST(Draws, RanksWithDifferentSeedsFail) {
  const Plan plan = noise();
  on_threads(2, [&](const Communicator& communicator) {
    SessionOptions options = options_for(communicator);
    options.seed = communicator.rank();
    EXPECT_TRUE(
        fails([&] { Session(plan, options).run({}); }, ErrorKind::kRankFailure, {"seed 0", "seed 1"}));
  });
}

}  // namespace
}  // namespace tilefuse::test
