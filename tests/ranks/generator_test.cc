#include "tilefuse/generator.h"

#include "tests/ranks/ranks.h"

namespace tilefuse::test {
namespace {

TEST(GeneratorOnRanks, ALostRankIsAnErrorOfTheStepAndNotOfARequest) {
  const Plan plan = compile(TILEFUSE_SOURCE_DIR "/tests/command/exports/llama.onnx",
                            {.paged_kv = true, .tensor_parallel = 2});
  on_threads(2, [&](const Communicator& communicator) {
    Generator generator(plan, {.session = options_for(communicator), .kv_blocks = 4});
    generator.add({{1, 2}, 4});
    generator.add({{3}, 4});
    const auto run_out = [&] {
      while (!generator.is_idle()) {
        for (const Progress& progress : generator.step()) EXPECT_NE(progress.finish, Finish::kFailed);
      }
    };
    if (communicator.rank() == 0) {
      EXPECT_TRUE(fails(run_out, ErrorKind::kRankFailure, {"rank 1", "unplugged"}));
    } else {
      generator.step();
      communicator.abort("unplugged");
    }
  });
}

}  // namespace
}  // namespace tilefuse::test
