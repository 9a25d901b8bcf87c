// The scheduler and the state manager, with no model. In its place, every cell of state holds a hash of the
// tokens that it was computed from, and each read checks that.
#include "generation/scheduling/scheduler.h"

#include <map>
#include <numeric>

#include "tests/testing.h"

namespace tilefuse::test {
namespace {

using generation::BatchEntry;
using generation::kNoBlock;
using generation::StateLayout;
using Tokens = std::vector<int64_t>;
using enum StateInfo::Kind;

uint64_t extended(uint64_t hash, int64_t token) {
  return (hash ^ (hash >> 29U)) * 0x9E3779B97F4A7C15U + token + 1;
}

// Mostly a cycle, so that many drafts stand, and not all.
int64_t next_token(uint64_t hash, int64_t last) {
  return (hash >> 40U) % 8 == 0 ? static_cast<int64_t>((hash >> 50U) % 5) : (last + 1) % 5;
}

class Simulation {
 public:
  explicit Simulation(const StateLayout& layout, const generation::SchedulerOptions& options = {8, 7, 0})
      : scheduler(layout, options), layout_(layout), options_(options) {}

  int64_t add(const Tokens& prompt, int64_t count) {
    const int64_t number = std::ssize(tokens);
    const int64_t length = std::ssize(tokens.emplace_back(prompt));
    scheduler.add({number, prompt, length, length + count, length - 1});
    return number;
  }

  void step() {
    const std::span<BatchEntry> batch = scheduler.schedule();
    ASSERT_FALSE(batch.empty());
    ASSERT_LE(std::ssize(batch), options_.max_sequences);
    std::vector<std::vector<uint64_t>> hashes;
    for (const BatchEntry& entry : batch) hashes.push_back(write(entry));
    for (size_t i = 0; i < batch.size(); ++i) check_reads(batch[i], hashes[i]);
    for (size_t i = 0; i < batch.size(); ++i) pick(batch[i], hashes[i]);
  }

  void finish() {
    while (scheduler.running() + scheduler.waiting() > 0 && !testing::Test::HasFailure()) step();
    for (const auto kind : {kPaged, kWindowed, kRecurrent})
      EXPECT_EQ(scheduler.states().pool(kind).in_use(), 0);
  }

  // What a sequence gets with no cache at all.
  Tokens alone(Tokens all, size_t length) const {
    while (all.size() < length) {
      const bool is_long = layout_.restart_length > 0 && std::ssize(all) > layout_.restart_length;
      all.push_back(
          next_token(std::accumulate(all.begin(), all.end(), uint64_t{is_long}, extended), all.back()));
    }
    return all;
  }

  generation::Scheduler scheduler;
  std::vector<Tokens> tokens;  // By sequence.
  int64_t computed_rows = 0;

 private:
  int64_t cell(std::span<const int64_t> blocks, int64_t position) const {
    const int64_t block = blocks[position / layout_.block_size];
    EXPECT_TRUE(block >= 0 && block < layout_.blocks);
    return block * layout_.block_size + position % layout_.block_size;
  }

  // Gives the hash after each position of the sequence.
  std::vector<uint64_t> write(const BatchEntry& entry) {
    std::vector<uint64_t> hashes;
    for (int64_t position = 0; position < entry.end(); ++position) {
      const int64_t offset = position - entry.first_position;
      hashes.push_back(extended(hashes.empty() ? entry.is_long : hashes.back(),
                                offset < 0 ? tokens[entry.sequence][position] : entry.tokens[offset]));
      if (offset < 0) continue;
      ++computed_rows;
      if (layout_.has_paged) paged_[cell(entry.blocks, position)] = hashes.back();
      if (layout_.window > 0) windowed_[cell(entry.window_blocks, position)] = hashes.back();
      if (layout_.slots > 0 && entry.state_writes[offset] != kNoBlock)
        slots_[entry.state_writes[offset]] = hashes.back();
    }
    return hashes;
  }

  void check_reads(const BatchEntry& entry, const std::vector<uint64_t>& hashes) {
    for (int64_t position = 0; position < entry.end(); ++position) {
      ASSERT_TRUE(!layout_.has_paged || paged_[cell(entry.blocks, position)] == hashes[position]);
      const bool is_in_window = layout_.window > 0 && position > entry.first_position - layout_.window;
      ASSERT_TRUE(!is_in_window || windowed_[cell(entry.window_blocks, position)] == hashes[position]);
    }
    if (layout_.slots == 0) return;
    ASSERT_TRUE(entry.first_position == 0 ? entry.state_read == kNoBlock
                                          : slots_[entry.state_read] == hashes[entry.first_position - 1]);
  }

  void pick(const BatchEntry& entry, const std::vector<uint64_t>& hashes) {
    Tokens picked;
    for (int64_t position = entry.end() - entry.logit_count; position < entry.end(); ++position) {
      const int64_t own = entry.tokens[position - entry.first_position];
      if (!picked.empty() && picked.back() != own) break;
      picked.push_back(next_token(hashes[position], own));
    }
    Tokens& all = tokens[entry.sequence];
    all.insert(all.end(), picked.begin(), picked.end());
    scheduler.advance(entry, picked);
    if (std::ssize(all) == scheduler.find(entry.sequence)->final_length) scheduler.remove(entry.sequence);
  }

  StateLayout layout_;
  generation::SchedulerOptions options_;
  std::map<int64_t, uint64_t> paged_;
  std::map<int64_t, uint64_t> windowed_;
  std::map<int64_t, uint64_t> slots_;
};

StateLayout layout_of(int64_t blocks, bool has_paged, int64_t window = 0, int64_t slots = 0) {
  return {.block_size = 4,
          .blocks = blocks,
          .has_paged = has_paged,
          .window = window,
          .slots = slots,
          .reuses_prefixes = true,
          .idle_blocks = blocks};
}

Tokens random_tokens(int count) {
  Tokens tokens(count);
  std::ranges::generate(tokens, [] { return random_below(5); });
  return tokens;
}

TEST(Scheduler, GivesEachSequenceItsOwnTokensUnderAnyLoad) {
  constexpr int kLongest = 60;
  int64_t preemptions = 0;
  int64_t cached = 0;
  for (int trial = 0; trial < 400 && !HasFailure(); ++trial) {
    SCOPED_TRACE(trial);
    const int kinds = 1 + trial % 7;
    const generation::SchedulerOptions options{1 + random_below(6), 1 + random_below(20), random_below(4)};
    StateLayout layout = layout_of(0, kinds % 2 == 1, kinds / 2 % 2 == 1 ? 1 + random_below(12) : 0,
                                   kinds >= 4 ? 5 + options.speculate + random_below(12) : 0);
    layout.block_size = 1 + random_below(6);
    layout.restart_length = trial % 3 == 0 ? 20 : 0;
    layout.reuses_prefixes = trial % 5 != 0;
    for (layout.blocks = 1; layout.positions() < kLongest;) ++layout.blocks;
    layout.blocks += static_cast<int64_t>(random_below(3)) * random_below(8);
    layout.idle_blocks = random_below(30);

    Simulation simulation(layout, options);
    std::vector<Tokens> prompts;
    for (int turn = 0; turn < 20; ++turn) {
      Tokens prompt =
          prompts.empty() ? Tokens() : simulation.tokens[random_below(static_cast<int>(prompts.size()))];
      prompt.resize(std::min<size_t>(prompt.size(), random_below(36)));
      std::ranges::copy(random_tokens(1 + random_below(8)), std::back_inserter(prompt));
      simulation.add(prompts.emplace_back(prompt),
                     1 + random_below(kLongest - static_cast<int>(prompt.size())));
      for (int steps = random_below(9);
           steps > 0 && simulation.scheduler.running() + simulation.scheduler.waiting() > 0; --steps)
        simulation.step();
      if (random_below(4) == 0) simulation.scheduler.remove(random_below(turn + 1));
    }
    simulation.finish();
    for (size_t i = 0; i < prompts.size(); ++i)
      EXPECT_EQ(simulation.tokens[i], simulation.alone(prompts[i], simulation.tokens[i].size()));
    preemptions += simulation.scheduler.preemptions();
    cached += simulation.scheduler.cached_tokens();
  }
  EXPECT_GT(preemptions, 1000);
  EXPECT_GT(cached, 1000);
}

TEST(Scheduler, ComputesASharedPromptOnceForEveryKindOfState) {
  for (const StateLayout& layout : {layout_of(200, true), layout_of(200, false, 6),
                                    layout_of(200, true, 6, 40), layout_of(200, false, 0, 40)}) {
    Simulation simulation(layout);
    const Tokens prompt = random_tokens(41);
    for (int sample = 0; sample < 4; ++sample) simulation.add(prompt, 1);
    simulation.finish();
    EXPECT_EQ(simulation.computed_rows, 41 + 3);

    // The next turn of a conversation starts from the last whole block of the one before.
    const int64_t first_turn = simulation.add(prompt, 20);
    simulation.finish();
    simulation.computed_rows = 0;
    Tokens longer = simulation.tokens[first_turn];
    longer.insert(longer.end(), {1, 2});
    simulation.add(longer, 1);
    simulation.finish();
    EXPECT_EQ(simulation.computed_rows, 3);
  }
}

TEST(Scheduler, FreesTheBlocksBeforeAWindow) {
  Simulation simulation(layout_of(4, false, 8));
  simulation.add({1, 2, 3}, 500);
  simulation.finish();
  EXPECT_EQ(simulation.tokens[0], simulation.alone({1, 2, 3}, 503));
  EXPECT_EQ(simulation.scheduler.preemptions(), 0);
}

}  // namespace
}  // namespace tilefuse::test
