#include <fmt/ranges.h>

#include <cstdio>

#include "cli/display.h"
#include "cli/json.h"
#include "cli/open_plan.h"
#include "cli/process.h"
#include "cli/ranks.h"
#include "support/error.h"
#include "tilefuse/generator.h"

namespace tilefuse::cli {
namespace {

struct Outcome {
  std::vector<Progress> sequences;  // All of each prompt's.
  GeneratorStatistics before;
  GeneratorStatistics after;

  template <class T>
  T total(T GeneratorStatistics::* field) const {
    return after.*field - before.*field;
  }
  double rate(int64_t GeneratorStatistics::* tokens, double GeneratorStatistics::* seconds) const {
    return total(tokens) > 0 ? static_cast<double>(total(tokens)) / total(seconds) : 0;
  }
  double prefill_rate() const {
    return rate(&GeneratorStatistics::prompt_tokens, &GeneratorStatistics::prompt_seconds);
  }
  double decode_rate() const {
    return rate(&GeneratorStatistics::decoded_tokens, &GeneratorStatistics::decode_seconds);
  }
};

// One prompt's tokens make one line, which can be the next prompt. Several prompts take turns, line by line.
void show(const Progress& news, const Outcome& outcome, size_t prompt) {
  if (outcome.sequences.size() == 1) {
    const bool goes_on = !outcome.sequences[0].tokens.empty() && !news.tokens.empty();
    fmt::print("{}{}{}", goes_on ? "," : "", fmt::join(news.tokens, ","), news.finish ? "\n" : "");
  } else if (!news.tokens.empty()) {
    fmt::println("{}: {}", prompt, fmt::join(news.tokens, ","));
  }
  // Open MPI drops a part of a line that is still on its way when anything reaches standard error.
  if (outcome.sequences.size() == 1 && !news.finish && Communicator::is_under_launcher()) return;
  if (std::fflush(stdout) != 0) fail(ErrorKind::kIo, "cannot write to standard output");
}

Outcome generate_all(Generator& generator, const Arguments& arguments, bool streams) {
  Outcome outcome{.before = generator.statistics()};
  for (const std::vector<int64_t>& prompt : arguments.prompts) {
    Request request = arguments.request;
    request.prompt = prompt;
    outcome.sequences.push_back({with_context(fmt::format("prompt {}", outcome.sequences.size()),
                                              [&] { return generator.add(request); })});
  }
  while (!generator.is_idle()) {
    for (const Progress& news : generator.step()) {
      const size_t prompt = news.sequence - outcome.sequences.front().sequence;
      if (streams) show(news, outcome, prompt);
      Progress& all = outcome.sequences[prompt];
      all.tokens.insert(all.tokens.end(), news.tokens.begin(), news.tokens.end());
      all.finish = news.finish;
    }
  }
  outcome.after = generator.statistics();
  return outcome;
}

Json to_json(const Outcome& outcome) {
  Json sequences = Json::array();
  for (const auto& [number, tokens, finish] : outcome.sequences) {
    sequences.push_back({{"tokens", tokens},
                         {"finish", finish == Finish::kLength ? "length"
                                    : finish == Finish::kStop ? "stop"
                                                              : "invalid_logits"}});
  }
  return {{"sequences", sequences},
          {"prefill_tokens_per_second", outcome.prefill_rate()},
          {"decode_tokens_per_second", outcome.decode_rate()},
          {"steps", outcome.total(&GeneratorStatistics::steps)},
          {"drafted_tokens", outcome.total(&GeneratorStatistics::drafted_tokens)},
          {"accepted_tokens", outcome.total(&GeneratorStatistics::accepted_tokens)},
          {"cache_bytes", outcome.after.cache_bytes},
          {"peak_memory_bytes", peak_memory_bytes()}};
}

void summarize(const Outcome& outcome) {
  const int64_t drafted = outcome.total(&GeneratorStatistics::drafted_tokens);
  fmt::println(stderr, "Prompts at {:.0f} tokens a second, new tokens at {:.0f}{}", outcome.prefill_rate(),
               outcome.decode_rate(),
               drafted > 0 ? fmt::format("; {} of {} drafts stood",
                                         outcome.total(&GeneratorStatistics::accepted_tokens), drafted)
                           : "");
}

void generate_on(const Rank& rank, const Plan& plan) {
  const Arguments& arguments = rank.arguments;
  GeneratorOptions options = arguments.generator;
  options.session = rank.session_options();
  Generator generator(plan, options);
  for (int turn = 1; turn < arguments.repeat; ++turn) generate_all(generator, arguments, /*streams=*/false);
  const Outcome outcome = generate_all(generator, arguments, rank.is_first() && !arguments.json);
  if (!rank.is_first()) return;
  arguments.json ? print_json(to_json(outcome)) : summarize(outcome);

  const auto failed = std::ranges::find(outcome.sequences, Finish::kInvalidLogits, &Progress::finish);
  if (failed == outcome.sequences.end()) return;
  std::fflush(stdout);
  fail(ErrorKind::kInvalidArgument, "prompt {}: after {} new tokens, the model's logits are NaN or infinite",
       failed - outcome.sequences.begin(), failed->tokens.size());
}

}  // namespace

int generate(const Arguments& arguments) {
  Arguments paged = arguments;
  paged.compile.paged_kv = true;
  for_each_rank(paged, open_plan, generate_on);
  return 0;
}

}  // namespace tilefuse::cli
