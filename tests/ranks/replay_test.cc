// These run on threads, and also under mpirun.
#include <fmt/format.h>

#include <barrier>
#include <cmath>

#include "tests/allocations.h"
#include "tests/ranks/ranks.h"
#include "tilefuse/queue.h"

namespace tilefuse::test {
namespace {

using enum ElementType;

constexpr int kReplays = 10;
constexpr std::array<std::string_view, 4> kOps{"sum", "prod", "min", "max"};

// Integers over their whole range, and floats with a few NaNs.
Tensor random_values(int64_t count, ElementType type) {
  if (is_float(type)) {
    const Tensor values = normal({count});
    for (int64_t i = 0; i < count; i += 97) values.elements<float>()[random_below(count)] = NAN;
    return values.cast(type);
  }
  Tensor values(type, {count});
  for (uint8_t& byte : values.elements<uint8_t>()) byte = random_below(256);
  return values;
}

// In rank order, with T as wide as the type or wider.
template <class T>
Tensor combine(std::string_view op, const Tensors& parts, ElementType wide) {
  using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  const Tensor total = parts[0].cast(wide);
  for (const Tensor& part : std::span(parts).subspan(1)) {
    const Tensor next = part.cast(wide);
    for (size_t i = 0; i < total.element_count(); ++i) {
      T& a = total.elements<T>()[i];
      const T b = next.elements<T>()[i];
      if (op == "sum" || std::isnan(b)) {
        a = static_cast<Wrapping>(a) + static_cast<Wrapping>(b);
      } else if (op == "prod") {
        a = static_cast<Wrapping>(a) * static_cast<Wrapping>(b);
      } else {
        a = op == "min" ? std::min(a, b) : std::max(a, b);
      }
    }
  }
  return total.cast(parts[0].type());
}

testing::AssertionResult is_exactly(const Tensor& actual, const Tensor& expected) {
  return is_float(actual.type()) ? is_close(actual, expected, 0)
                                 : testing::AssertionResult(bytes_of(actual) == bytes_of(expected));
}

class ReplayOf : public testing::TestWithParam<ElementType> {};

TEST_P(ReplayOf, EveryOpGivesNewResultsForNewContents) {
  const ElementType type = GetParam();
  std::string body;
  for (const std::string_view op : kOps)
    body += fmt::format(R"({0} = ai.tilefuse.AllReduce<op = "{0}">(x) )", op);
  const Plan plan =
      Model(fmt::format("({}[n] x) => (sum, prod, min, max) {{ {} }}", onnx_type(type), body)).compile();

  for (const int ranks : world_sizes()) {
    // On each side of the size from which a rank combines only its share.
    for (const int64_t count : {int64_t{5}, int64_t{40'001} * 8 / bits_of(type) / std::max(ranks - 1, 1)}) {
      std::vector<Tensors> contents(kReplays), expected(kReplays);
      for (int turn = 0; turn < kReplays; ++turn) {
        for (int rank = 0; rank < ranks; ++rank) contents[turn].push_back(random_values(count, type));
        for (const std::string_view op : kOps) {
          expected[turn].push_back(is_float(type) ? combine<float>(op, contents[turn], kFloat32)
                                                  : combine<int64_t>(op, contents[turn], kInt64));
        }
      }
      on_ranks(ranks, [&](const Communicator& communicator) {
        Session session(plan, options_for(communicator));
        const Tensors inputs{Tensor(type, {count})}, outputs = session.allocate_outputs(inputs);
        const Capture capture = session.capture(inputs, outputs);
        Queue queue;
        for (int turn = 0; turn < kReplays; ++turn) {
          copy_into(inputs[0], contents[turn][communicator.rank()]);
          queue.replay(capture).wait();
          for (size_t op = 0; op < kOps.size(); ++op) {
            EXPECT_TRUE(is_exactly(outputs[op], expected[turn][op]))
                << kOps[op] << " of " << count << " on " << ranks << " ranks, turn " << turn;
          }
        }
      });
    }
  }
}

INSTANTIATE_TEST_SUITE_P(EachType, ReplayOf,
                         testing::Values(kInt8, kInt32, kInt64, kFloat16, kBfloat16, kFloat32),
                         [](const auto& test) { return std::string(name_of(test.param)); });

// The first bytes go with the handshake, and the rest in a few short messages or in one long one.
TEST(Exchanges, DeliverEveryLengthAroundThoseOfShortMessages) {
  std::string text(600'000, ' ');
  for (char& letter : text) letter = static_cast<char>(random_below(256));
  for (const int ranks : world_sizes()) {
    on_ranks(ranks, [&](const Communicator& communicator) {
      for (const int limit : {1024, 4000, 8000, 12'000, 64'000, 576'000}) {
        for (int length = limit - 130; length <= limit - 126; ++length) {
          const Strings all =
              communicator.all_gather(text.substr(communicator.rank(), length + communicator.rank()));
          for (int rank = 0; rank < ranks; ++rank)
            EXPECT_TRUE(all[rank] == text.substr(rank, length + rank)) << length;
        }
      }
    });
  }
}

class ReplayOfAProduct : public testing::Test {
 protected:
  static constexpr int64_t kRows = 9, kDepth = 40, kColumns = 330;

  // relu(the sum of x · w over the ranks)
  Tensor expected(const Tensors& xs) const {
    const Tensor y = tensor_of({kRows, kColumns}, std::vector<double>(kRows * kColumns), kFloat64);
    for (const Tensor& x : xs) {
      for (int64_t i = 0; i < kRows * kColumns * kDepth; ++i) {
        const int64_t row = i / kDepth / kColumns, column = i / kDepth % kColumns, k = i % kDepth;
        y.elements<double>()[i / kDepth] +=
            double{x.elements<float>()[row * kDepth + k]} * w.elements<float>()[k * kColumns + column];
      }
    }
    for (double& value : y.elements<double>()) value = std::max(value, 0.0);
    return y.cast(kFloat32);
  }

  const Tensor w = normal({kDepth, kColumns});
  const Plan plan = Model("(float[m, 40] x) => (y) <" + weight("w", w) +
                          "> { p = MatMul(x, w)  s = ai.tilefuse.AllReduce(p)  y = Relu(s) }")
                        .compile({.comm_turns = 4});
};

TEST_F(ReplayOfAProduct, RunsAheadOfItsCaller) {
  for (const int ranks : world_sizes()) {
    std::vector<Tensors> contents(kReplays);
    Tensors wanted;
    for (Tensors& xs : contents) {
      for (int rank = 0; rank < ranks; ++rank) xs.push_back(normal({kRows, kDepth}));
      wanted.push_back(expected(xs));
    }
    on_ranks(ranks, [&](const Communicator& communicator) {
      const Tensors inputs{Tensor(kFloat32, {kRows, kDepth})}, outputs{Tensor(kFloat32, {kRows, kColumns})};
      const Capture capture = Session(plan, options_for(communicator)).capture(inputs, outputs);
      Tensors results;
      Queue queue;
      for (const Tensors& xs : contents) {
        queue.call([&] { copy_into(inputs[0], xs[communicator.rank()]); });
        queue.replay(capture);
        queue.call([&] { results.push_back(outputs[0].cast(kFloat32)); });
      }
      queue.finish();
      for (int turn = 0; turn < kReplays; ++turn) EXPECT_TRUE(is_close(results[turn], wanted[turn]));
    });
  }
}

TEST_F(ReplayOfAProduct, AllocatesNothingEvenTheFirstTime) {
  if (!kCountsAllocations) GTEST_SKIP() << "allocations are not counted under the sanitizers";
  const Tensors inputs{normal({kRows, kDepth})};
  for (const int ranks : world_sizes()) {
    // The count is of all threads, so each must keep still while any is counting.
    std::barrier in_step(Communicator::is_under_launcher() ? 1 : ranks);
    on_ranks(ranks, [&](const Communicator& communicator) {
      Session session(plan, options_for(communicator));
      const Capture capture = session.capture(inputs, session.allocate_outputs(inputs));
      Queue queue;
      in_step.arrive_and_wait();
      const int64_t before = allocations();
      in_step.arrive_and_wait();
      capture.replay();
      for (int turn = 0; turn < kReplays; ++turn) queue.replay(capture);
      queue.finish();
      in_step.arrive_and_wait();
      const int64_t after = allocations();
      in_step.arrive_and_wait();
      EXPECT_EQ(after, before) << "on " << ranks << " ranks";
    });
  }
}

}  // namespace
}  // namespace tilefuse::test
