#include "runtime/plan_file.h"

#include <xxhash.h>

#include <cstring>

#include "api/bridge.h"
#include "tests/testing.h"

namespace tilefuse::test {
namespace {

namespace fs = std::filesystem;

class PlanFile : public testing::Test {
 protected:
  const Model model{
      "(float[m, 8] x, float[n, 20] z, int64[k] i) => (y) <int64[1] one = {1}, int64[1] two = {2}, int64[1] "
      "far = {99}, " +
      weight("w", normal({8, 20})) + R"(> {
    p = MatMul(x, w)  a = Add(p, z)  r = LeakyRelu(a)  s = Slice(r, one, far, one, two)  t = Transpose(s)  g = Gather(t, i)  y = Softmax(g) })"};
  const Tensors inputs{normal({3, 8}), normal({1, 20}), tensor_of({2}, {9, 0}, ElementType::kInt64)};
  const Folder folder;
  const fs::path path = folder / "model.plan";

  std::string saved() const {
    model.compile().save(path);
    return read_file(path);
  }
  runtime::Shards load_shards() const {
    runtime::LoadedPlan loaded = runtime::load_plan(path, api::find_device);
    loaded.weights->read(loaded.shards);
    return std::move(loaded.shards);
  }
  testing::AssertionResult is_refused(const std::string& bytes, const std::string& word,
                                      const LoadOptions& options = {}) const {
    return fails([&] { Plan::load(folder.write("bad.plan", bytes), options); }, ErrorKind::kInvalidPlan,
                 {"bad.plan", word});
  }
};

TEST_F(PlanFile, GivesTheSameBytesAndTheSameResults) {
  const std::string first = saved();
  const Plan loaded = Plan::load(path, {.verify_weights = true});
  EXPECT_EQ(bytes_of(Session(loaded).run(inputs)[0]), bytes_of(model.run(inputs)[0]));
  EXPECT_TRUE(saved() == first);
  loaded.save(folder / "again.plan");
  EXPECT_TRUE(read_file(folder / "again.plan") == first);
}

TEST_F(PlanFile, KeepsTheChecksOnSizes) {
  saved();
  EXPECT_TRUE(fails([&] { Session(Plan::load(path)).run(Tensors{inputs[0], normal({2, 20}), inputs[2]}); },
                    ErrorKind::kInvalidArgument, {"3 against 2"}));
}

TEST_F(PlanFile, EveryLengthButTheRightOneIsRefused) {
  const std::string whole = saved();
  EXPECT_TRUE(is_refused("", "empty"));
  EXPECT_TRUE(is_refused(whole + "x", "damaged"));
  for (size_t length = 8; length < whole.size(); length += 61)
    ASSERT_TRUE(is_refused(whole.substr(0, length), "cut short"));
}

TEST_F(PlanFile, AChangeToAnyByteThatMattersIsFound) {
  const std::string whole = saved();
  uint64_t metadata_bytes = 0;
  std::memcpy(&metadata_bytes, whole.data() + 24, sizeof metadata_bytes);
  const auto flipped = [&](size_t position) {
    std::string bytes = whole;
    bytes[position] ^= 0x10;
    return bytes;
  };
  for (size_t position = 8; position < 56 + metadata_bytes; ++position)
    ASSERT_TRUE(is_refused(flipped(position), "damaged")) << position;
  EXPECT_TRUE(is_refused(flipped(0), "not a tilefuse plan"));
  EXPECT_TRUE(is_refused(flipped(whole.size() - 100), "weights", {.verify_weights = true}));
  const Plan damaged = Plan::load(folder / "bad.plan");  // Loading alone does not read the weights.
  EXPECT_TRUE(fails([&] { Session{damaged}; }, ErrorKind::kInvalidPlan, {"bad.plan", "weights"}));
}

TEST_F(PlanFile, WeightsWithOnlyTheHeadersChecksumAreCheckedToo) {
  std::string bytes = read_file(TILEFUSE_SOURCE_DIR "/tests/runtime/plans/v1/model.plan");
  EXPECT_NO_THROW(Session(Plan::load(folder.write("good.plan", bytes))));
  bytes.back() ^= 1;
  EXPECT_TRUE(fails([&] { Session(Plan::load(folder.write("bad.plan", bytes))); }, ErrorKind::kInvalidPlan,
                    {"weights"}));
}

// Each of two ranks has 4 MB of the large weight, and both have the small one.
class ShardedPlanFile : public PlanFile {
 protected:
  ShardedPlanFile() {
    const Model sharded(
        R"((float[1, 1024] x) => (y) <float[1024, 2048] w = ["location": "w"], float[2048] b = ["location": "w"]> {
      p = MatMul(x, w)  s = Softmax(p)  y = Mul(s, b) })");
    sharded.compile({.model = {.data_files = {{"w", normal({1024, 2048})}}}, .tensor_parallel = 2})
        .save(path);
  }
};

TEST_F(ShardedPlanFile, ARankReadsOnlyItsOwnBlocks) {
  std::string bytes = read_file(path);
  bytes[1 << 20] ^= 1;  // Among the first weights, which all ranks share.
  const Plan all_damaged = Plan::load(folder.write("all.plan", bytes));
  bytes = read_file(path);
  bytes[3 << 20] ^= 1;
  const Plan first_damaged = Plan::load(folder.write("first.plan", bytes));
  const auto start = [](const Plan& plan, int rank) {
    return [=] { Session(plan, {.communicator = Communicator::for_threads(2)[rank]}); };
  };
  EXPECT_NO_THROW(start(first_damaged, 1)());
  EXPECT_TRUE(fails(start(first_damaged, 0), ErrorKind::kInvalidPlan, {"weights"}));
  EXPECT_TRUE(fails(start(all_damaged, 1), ErrorKind::kInvalidPlan, {"weights"}));
}

TEST_F(ShardedPlanFile, TheHeadersChecksumCoversAllTheWeights) {
  const std::string bytes = read_file(path);
  std::array<uint64_t, 7> header{};
  std::memcpy(header.data(), bytes.data(), sizeof header);
  const std::string weights = bytes.substr((sizeof header + header[3] + 63) / 64 * 64);
  EXPECT_EQ(header[5], XXH3_64bits(weights.data(), weights.size()));
}

TEST_F(PlanFile, ANewerFormatIsRefusedByVersion) {
  std::string bytes = saved();
  bytes[8] = runtime::kPlanFormatVersion + 1;
  const uint64_t checksum = XXH3_64bits(bytes.data(), 48);
  std::memcpy(bytes.data() + 48, &checksum, sizeof checksum);
  EXPECT_TRUE(is_refused(bytes, "upgrade"));
}

// One of them would wait for the other for ever.
TEST_F(PlanFile, RanksThatDifferInTheirCollectivesAreRefused) {
  runtime::Shards shards;
  for (const std::string op : {"ai.tilefuse.AllReduce", "Neg"}) {
    Model("(float[2] x) => (y) { y = " + op + "(x) }").compile().save(path);
    shards.push_back(load_shards().front());
  }
  runtime::save_plan(shards, {}, path);
  EXPECT_TRUE(fails([&] { Plan::load(path); }, ErrorKind::kInvalidPlan, {"differ in their collectives"}));
}

// A kernel may count on its operands being apart, and on their staying as it checked them.
TEST_F(PlanFile, ValuesThatShareABufferWhileInUseAreRefused) {
  const auto is_refused_after = [&](const std::string& nodes, const auto& alter) {
    Model("(float[2, 2] x) => (y) {" + nodes + "}").compile().save(path);
    runtime::Shards shards = load_shards();
    alter(shards.front().steps);
    runtime::save_plan(shards, {}, path);
    return fails([&] { Plan::load(path); }, ErrorKind::kInvalidPlan, {"overwritten"});
  };
  const auto sharing = [](size_t writer, size_t owner) {
    return [=](auto& steps) { steps.at(writer).destinations = steps.at(owner).destinations; };
  };
  const std::string chain = "a = Softmax(x)  b = Softmax(a)  c = Softmax(b)  ";
  EXPECT_TRUE(is_refused_after(chain + "y = MatMul(a, c)", sharing(2, 1))) << "its own operand";
  EXPECT_TRUE(is_refused_after(chain + "y = MatMul(a, c)", sharing(2, 0))) << "a later step's operand";
  EXPECT_TRUE(is_refused_after(chain + "y = MatMul(a, c)", sharing(2, 3))) << "an operand in the output";
  EXPECT_TRUE(
      is_refused_after("a = Softmax(x)  t = Transpose(a)  b = Softmax(t)  y = Softmax(b)", sharing(2, 0)))
      << "through a view";
  const std::string choice = R"(s = ReduceSum<keepdims = 0>(x)  c = Cast<to = 9>(s)
    p, q = If<then_branch = t() => (a, b) { a = Neg(x)  b = Abs(x) },
              else_branch = e() => (d, f) { d = Abs(x)  f = Neg(x) }>(c)  y = MatMul(p, q))";
  EXPECT_TRUE(is_refused_after(choice, [](auto& steps) {
    for (runtime::Step& step : steps) {
      if (!step.is_view()) step.destinations.back() = step.destinations.front();
    }
  })) << "two results";
}

// The checksum stops accidents. This is for metadata that is wrong although its checksum is right.
TEST_F(PlanFile, AlteredMetadataIsRefusedOrRunsWithinBounds) {
  saved();
  const runtime::Shards shards = load_shards();
  const runtime::Plan& original = shards.front();
  ASSERT_EQ(original.weights.size(), 1);
  const std::string metadata =
      runtime::encode_metadata(shards, {}, [](const runtime::Weight&) { return 0; }, {});
  int refused = 0, ran = 0;
  for (size_t position = 0; position < metadata.size(); ++position) {
    for (const int change : {1, 2, -1}) {
      std::string altered = metadata;
      altered[position] = static_cast<char>(altered[position] + change);
      try {
        const Plan plan(std::make_shared<Plan::Impl>(
            runtime::decode_metadata(altered, original.weights[0].data, api::find_device).shards,
            ModelInfo()));
        Session(plan, {.threads = 1}).run(inputs);
        ++ran;
      } catch (const Error&) {
        ++refused;
      }
    }
  }
  EXPECT_GT(refused, 0);
  EXPECT_GT(ran, 0);
}

TEST_F(PlanFile, SavingOverALoadedPlanDoesNotDisturbIt) {
  saved();
  Session session(Plan::load(path));
  Model("(float[1] x) => (y) { y = Neg(x) }").compile().save(path);
  EXPECT_EQ(bytes_of(session.run(inputs)[0]), bytes_of(model.run(inputs)[0]));
}

TEST_F(PlanFile, SavingFollowsALinkAndReplacesOnlyRegularFiles) {
  fs::create_symlink(folder.write("real.plan", "old"), path);
  const std::string bytes = saved();
  EXPECT_TRUE(fs::is_symlink(path));
  EXPECT_TRUE(read_file(folder / "real.plan") == bytes);
  fs::create_directory(folder / "sub");
  EXPECT_TRUE(fails([&] { model.compile().save(folder / "sub"); }, ErrorKind::kIo, {"sub", "regular"}));
  EXPECT_TRUE(fails([&] { model.compile().save(folder / "none" / "x.plan"); }, ErrorKind::kIo, {"x.plan"}));
}

}  // namespace
}  // namespace tilefuse::test
