#include "generation/engine.h"

#include <map>
#include <thread>

#include "api/running.h"
#include "generation/running/paged_runner.h"
#include "generation/scheduling/drafts.h"
#include "tests/testing.h"

namespace tilefuse::test {
namespace {

using Tokens = std::vector<int64_t>;

// Each decoder that real exporters wrote, with a pool that starts as NaN.
class Generation : public testing::TestWithParam<std::string> {
 protected:
  generation::Engine& start(const GeneratorOptions& options) {
    const Plan plan = compile(path_, {.paged_kv = true});
    const auto [shards, queue] = api::Launch::of(plan, {.threads = 2});
    engine_.emplace(shards, plan.model().decoder, api::find_device("cpu"), queue, options);
    for (const ir::TensorView& pool :
         dynamic_cast<const generation::PagedRunner&>(engine_->runner()).states())
      std::fill_n(pool.data, ir::byte_count(pool.type, pool.shape), std::byte{0xFF});
    return *engine_;
  }

  void step() {
    for (const Progress& progress : engine_->step()) {
      EXPECT_NE(progress.finish, Finish::kInvalidLogits);
      std::ranges::copy(progress.tokens, std::back_inserter(generated[progress.sequence]));
    }
  }

  void finish() {
    while (!engine_->is_idle()) step();
  }

  // The unpaged model, which reads the whole sequence again for each token.
  Tokens plain_loop(Tokens tokens, int64_t count) {
    for (int64_t turn = 0; turn < count; ++turn) {
      const int64_t length = std::ssize(tokens);
      Tensors inputs;
      for (const TensorInfo& info : unpaged_.inputs()) {
        if (info.shape.size() == 4) {
          inputs.emplace_back(info.type, Shape{1, *info.shape[1].size, 0, 16});
          continue;
        }
        const std::span values = inputs.emplace_back(info.type, Shape{1, length}).elements<int64_t>();
        for (int64_t i = 0; i < length; ++i)
          values[i] = info.name == "input_ids" ? tokens[i] : info.name == "position_ids" ? i : 1;
      }
      const Tensor logits = session_.run(inputs).front();
      const std::span last = logits.elements<float>().last(logits.shape().back());
      tokens.push_back(std::ranges::max_element(last) - last.begin());
    }
    return {tokens.end() - count, tokens.end()};
  }

  static Tokens prompt_of(int length) {
    Tokens tokens(length);
    std::ranges::generate(tokens, [] { return random_below(256); });
    return tokens;
  }

  std::map<int64_t, Tokens> generated;

 private:
  std::filesystem::path path_ = TILEFUSE_SOURCE_DIR "/tests/command/exports/" + GetParam() + ".onnx";
  Plan unpaged_ = compile(path_);
  Session session_{unpaged_};
  std::optional<generation::Engine> engine_;
};

TEST_P(Generation, SequencesArePreemptedAndReuseFreedBlocks) {
  const std::vector prompts{prompt_of(30), prompt_of(1), prompt_of(17), prompt_of(5), prompt_of(29)};
  for (const auto& [block_size, drafts] : {std::pair{16, 0}, {5, 3}, {1, 1}}) {
    const int64_t blocks = ceil_div(60, block_size);
    generation::Engine& engine =
        start({.kv_blocks = blocks, .kv_block_size = block_size, .prompt_chunk = 7, .speculate = drafts});
    generated.clear();
    for (const Tokens& prompt : prompts) engine.add({prompt, 20});
    finish();
    for (int64_t i = 0; i < std::ssize(prompts); ++i)
      EXPECT_EQ(generated[i], plain_loop(prompts[i], 20)) << i;
    EXPECT_GT(engine.statistics().preemptions, 0);
  }
}

TEST_P(Generation, SequencesJoinAndLeaveBetweenSteps) {
  generation::Engine& engine = start({.max_sequences = 2});
  const std::vector prompts{prompt_of(3), prompt_of(20), prompt_of(9)};
  engine.add({prompts[0], 30});
  for (int turn = 0; turn < 4; ++turn) step();
  engine.add({prompts[1], 60});
  engine.add({prompts[2], 12});  // There is no room for it yet.
  for (int turn = 0; turn < 5; ++turn) step();
  EXPECT_FALSE(generated.contains(2));
  EXPECT_TRUE(fails([&] { engine.add({{256}}); }, ErrorKind::kInvalidArgument, {"256", "vocabulary"}));
  engine.cancel(1);
  finish();
  EXPECT_EQ(generated[0], plain_loop(prompts[0], 30));
  EXPECT_EQ(generated[1], plain_loop(prompts[1], 5));
  EXPECT_EQ(generated[2], plain_loop(prompts[2], 12));
}

INSTANTIATE_TEST_SUITE_P(Exports, Generation,
                         testing::Values("gpt2", "llama", "llama_nbits", "llama_genai_int4"),
                         [](const auto& test) { return test.param; });

// This one soon repeats a token for good, so that all its drafts stand.
using RepetitiveGeneration = Generation;

TEST_P(RepetitiveGeneration, DraftsThatStandSaveSteps) {
  generation::Engine& engine = start({.kv_blocks = 8, .speculate = 3});
  const Tokens prompt{5, 9, 100, 7};
  engine.add({prompt, 100});
  finish();
  EXPECT_EQ(generated[0], plain_loop(prompt, 100));
  EXPECT_LT(engine.statistics().steps, 50);
}

INSTANTIATE_TEST_SUITE_P(Exports, RepetitiveGeneration, testing::Values("gpt2"));

TEST(Generator, ThreadsShareOneThroughStreams) {
  constexpr int kThreads = 6;
  Generator generator(compile(TILEFUSE_SOURCE_DIR "/tests/command/exports/llama.onnx", {.paged_kv = true}),
                      {.kv_blocks = 6});
  const auto generate = [&](int64_t first, Tokens& tokens) {
    Generator::Stream stream = generator.open_stream();
    stream.add({{first, 7, 9}, 40});
    while (!stream.is_idle()) {
      stream.advance();
      for (const Progress& progress : stream.read())
        std::ranges::copy(progress.tokens, std::back_inserter(tokens));
    }
  };
  std::array<Tokens, kThreads> alone;
  std::array<Tokens, kThreads> together;
  for (int i = 0; i < kThreads; ++i) generate(i, alone[i]);
  {
    std::vector<std::jthread> threads;
    for (int i = 0; i < kThreads; ++i) threads.emplace_back(generate, i, std::ref(together[i]));
  }
  EXPECT_EQ(alone[0].size(), 40);
  EXPECT_EQ(together, alone);
  EXPECT_EQ(generator.statistics().blocks_in_use, 0);
}

Tokens drafts_after(Tokens tokens, int64_t count) {
  const int64_t length = std::ssize(tokens);
  generation::append_drafts(tokens, count);
  return {tokens.begin() + length, tokens.end()};
}

TEST(Drafts, FollowTheLongestAndThenTheLatestMatch) {
  EXPECT_EQ(drafts_after({1, 2, 3, 4, 5, 9, 2, 3, 6, 1, 2, 3}, 2), (Tokens{4, 5}));
  EXPECT_EQ(drafts_after({2, 3, 4, 2, 3, 6, 7, 2, 3}, 2), (Tokens{6, 7}));
  EXPECT_EQ(drafts_after({1, 2, 1, 2}, 5), (Tokens{1, 2, 1, 2, 1}));
  EXPECT_EQ(drafts_after({1, 2, 3, 2}, 2), Tokens());
  EXPECT_EQ(drafts_after({7}, 2), Tokens());
}

TEST(Sampler, TakesTheFirstLargestLogitAndRefusesNaN) {
  generation::Sampler sampler({});
  std::vector<float> logits(5000, -1);
  logits[1500] = logits[4999] = 2;
  EXPECT_EQ(sampler.pick(logits), 1500);
  logits[4000] = INFINITY;
  EXPECT_EQ(sampler.pick(logits), std::nullopt);
  logits[4000] = NAN;
  EXPECT_EQ(sampler.pick(logits), std::nullopt);
}

TEST(Sampler, DrawsInProportionFromWhatTopKAndTopPLeave) {
  // At a temperature of 2 the probabilities are 0.1, 0.4, 0.2, 0 and 0.3.
  const std::vector<float> logits{0, std::log(16.0F), std::log(4.0F), -INFINITY, std::log(9.0F)};
  const std::vector<std::pair<Request, std::vector<double>>> cases{
      {{.temperature = 2}, {0.1, 0.4, 0.2, 0, 0.3}},
      {{.temperature = 2, .top_k = 3}, {0, 4.0 / 9, 2.0 / 9, 0, 3.0 / 9}},
      {{.temperature = 2, .top_p = 0.65}, {0, 4.0 / 7, 0, 0, 3.0 / 7}},
      {{.temperature = 2, .top_k = 2, .top_p = 0.55}, {0, 1, 0, 0, 0}},
      {{.temperature = 2, .min_p = 0.6}, {0, 4.0 / 7, 0, 0, 3.0 / 7}}};
  constexpr int kDraws = 20000;
  for (const auto& [request, shares] : cases) {
    generation::Sampler sampler(request);
    sampler.set_seed(0);
    std::vector<double> counts(logits.size());
    for (int draw = 0; draw < kDraws; ++draw) ++counts[*sampler.pick(logits)];
    for (size_t token = 0; token < shares.size(); ++token)
      EXPECT_NEAR(counts[token] / kDraws, shares[token],
                  4 * std::sqrt(shares[token] * (1 - shares[token]) / kDraws));
  }
}

}  // namespace
}  // namespace tilefuse::test
