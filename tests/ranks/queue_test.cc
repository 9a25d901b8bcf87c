#include "tilefuse/queue.h"

#include <future>

#include "tests/ranks/ranks.h"

namespace tilefuse::test {
namespace {

using enum ElementType;

class Queues : public testing::Test {
 protected:
  static Tensors number(double value) { return {tensor_of({1}, {value})}; }
  static double value_of(const Tensors& tensors) { return values_of(tensors[0])[0]; }

  Session doubling{Model("(float[n] x) => (y) { y = Add(x, x) }").compile(), options_for({})};
};

TEST_F(Queues, AnEventOrdersWorkOnTwoOfThem) {
  const Tensors first = number(3), second = number(0), third = number(0);
  const Capture later = doubling.capture(second, third);
  std::promise<void> gate;
  Queue producer, consumer;
  producer.call([&] { gate.get_future().wait(); });
  const Event produced = producer.run(doubling, first, second);
  consumer.wait_for(produced);
  const Event consumed = consumer.replay(later);

  EXPECT_FALSE(produced.is_done());
  EXPECT_FALSE(consumed.is_done());
  gate.set_value();
  consumed.wait();
  EXPECT_TRUE(produced.is_done());
  EXPECT_EQ(value_of(third), 12);
}

TEST_F(Queues, AFailureTravelsThroughEventsUntilItIsReported) {
  const Tensors output = number(0);
  const auto is_refusal = [](const std::function<void()>& body) {
    return fails(body, ErrorKind::kInvalidArgument, {"'x'", "int32"});
  };
  Queue first, second;
  const Event before = first.call([] {});
  const Event failed = first.run(doubling, Tensors{tensor_of({1}, {1}, kInt32)}, output);
  const Event skipped = first.run(doubling, number(1), output);
  second.wait_for(skipped);
  const Event skipped_elsewhere = second.call([] { ADD_FAILURE() << "this should have been skipped"; });

  EXPECT_TRUE(is_refusal([&] { skipped_elsewhere.wait(); }));
  EXPECT_TRUE(is_refusal([&] { first.finish(); }));
  EXPECT_EQ(value_of(output), 0);

  first.run(doubling, number(2), output).wait();
  first.finish();
  EXPECT_EQ(value_of(output), 4);
  before.wait();
  EXPECT_TRUE(is_refusal([&] { failed.wait(); }));
}

TEST_F(Queues, KeepWhatTheirWorkNeedsAlive) {
  const Tensors output = number(0), replayed = number(0);
  std::optional<Event> done;
  {
    std::promise<void> gate;
    Queue queue;
    queue.call([opened = gate.get_future().share()] { opened.wait(); });
    {
      Session session = std::move(doubling);
      queue.run(session, number(5), output);
      done = queue.replay(session.capture(number(7), replayed));
    }
    gate.set_value();
  }
  done->wait();
  EXPECT_EQ(value_of(output), 10);
  EXPECT_EQ(value_of(replayed), 14);
}

TEST_F(Queues, TakeAnyBacklogInOrder) {
  std::vector<int> order;
  Queue queue;
  for (int i = 0; i < 2000; ++i) queue.call([&order, i] { order.push_back(i); });
  queue.finish();
  EXPECT_EQ(order.size(), 2000);
  EXPECT_TRUE(std::ranges::is_sorted(order));
}

TEST_F(Queues, ACaptureIsUntouchedByItsSessionsOtherRuns) {
  const Tensors input = number(1), output = number(0);
  const Capture capture = doubling.capture(input, output);
  EXPECT_EQ(value_of(output), 0);
  doubling.run(Tensors{normal({10'000})});
  input[0].elements<float>()[0] = 21;
  capture.replay();
  EXPECT_EQ(value_of(output), 42);
  EXPECT_TRUE(fails([&] { doubling.capture(input, input); }, ErrorKind::kInvalidArgument, {"overlaps"}));
}

}  // namespace
}  // namespace tilefuse::test
