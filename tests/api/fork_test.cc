// A child forked while another thread is in the middle of a run.
#include <sys/wait.h>
#include <unistd.h>

#include <latch>

#include "tests/testing.h"
#include "tilefuse/queue.h"

namespace tilefuse::test {
namespace {

// Whether the body held in a forked child. An alarm ends one that hangs.
bool holds_in_child(const std::function<bool()>& body) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(body() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

TEST(Fork, ASessionStillRunsAndAQueueSaysWhyNot) {
  Session session(Model("(float[n] x) => (y) { y = Neg(x) }").compile());
  std::latch is_running(1);
  std::latch may_finish(1);
  const Tensors inputs{tensor_of({1}, {1})};
  float result = 0;
  Queue queue;
  const Event event = queue.call([&] {
    session.run_allocating(inputs, [&](size_t, std::span<const int64_t>) {
      is_running.count_down();
      may_finish.wait();
      return &result;
    });
  });
  is_running.wait();

  EXPECT_TRUE(holds_in_child(
      [&] { return values_of(session.run(Tensors{tensor_of({2}, {2, 3})})[0]) == std::vector{-2.0, -3.0}; }));
  const auto is_refused = [](const std::function<void()>& call) {
    return holds_in_child(
        [&] { return static_cast<bool>(fails(call, ErrorKind::kInvalidArgument, {"fork"})); });
  };
  EXPECT_TRUE(is_refused([&] { event.wait(); }));
  EXPECT_TRUE(is_refused([&] { queue.finish(); }));
  EXPECT_TRUE(is_refused([&] { queue.call([] {}); }));
  EXPECT_TRUE(holds_in_child([&] {
    queue = Queue();
    return event.is_done();
  }));

  may_finish.count_down();
  queue.finish();
  EXPECT_EQ(result, -1);
}

}  // namespace
}  // namespace tilefuse::test
