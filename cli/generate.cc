#include <fmt/ranges.h>

#include <cstdio>
#include <ranges>

#include "cli/display.h"
#include "cli/inputs.h"
#include "cli/json.h"
#include "cli/open_plan.h"
#include "cli/process.h"
#include "cli/ranks.h"
#include "support/error.h"
#include "tilefuse/generator.h"

namespace tilefuse::cli {
namespace {

struct Outcome {
  std::vector<Progress> sequences;  // All of each sequence's.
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
  Request request = arguments.request;
  request.encoder_inputs = read_named_inputs(arguments.inputs);
  for (const auto [place, prompt] : std::views::enumerate(arguments.prompts)) {
    request.prompt = prompt;
    const int64_t first =
        with_context(fmt::format("prompt {}", place), [&] { return generator.add(request); });
    for (int64_t sample = 0; sample < request.n; ++sample) outcome.sequences.push_back({first + sample});
  }
  while (!generator.is_idle()) {
    for (const Progress& news : generator.step()) {
      const size_t prompt = news.sequence - outcome.sequences.front().sequence;
      if (streams) show(news, outcome, prompt);
      Progress& all = outcome.sequences[prompt];
      all.tokens.insert(all.tokens.end(), news.tokens.begin(), news.tokens.end());
      std::ranges::copy(news.logprobs, std::back_inserter(all.logprobs));
      std::ranges::copy(news.prompt_logprobs, std::back_inserter(all.prompt_logprobs));
      all.finish = news.finish;
      all.seed = news.seed;
      all.error = news.error;
    }
  }
  outcome.after = generator.statistics();
  return outcome;
}

const char* name_of(Finish finish) {
  switch (finish) {
    case Finish::kLength: return "length";
    case Finish::kStop: return "stop";
    case Finish::kFailed: return "failed";
    case Finish::kInvalidLogits: break;
  }
  return "invalid_logits";
}

Json to_json(std::span<const TokenLogprob> logprobs) {
  Json all = Json::array();
  for (const auto& [token, logprob, top] : logprobs)
    all.push_back({{"token", token}, {"logprob", logprob}, {"top", top}});
  return all;
}

Json to_json(const Outcome& outcome) {
  Json sequences = Json::array();
  for (const Progress& all : outcome.sequences) {
    Json& sequence =
        sequences.emplace_back(Json{{"tokens", all.tokens}, {"finish", name_of(all.finish.value())}});
    if (all.seed) sequence["seed"] = *all.seed;
    if (all.finish == Finish::kFailed) sequence["error"] = all.error;
    if (!all.logprobs.empty()) sequence["logprobs"] = to_json(all.logprobs);
    if (!all.prompt_logprobs.empty()) sequence["prompt_logprobs"] = to_json(all.prompt_logprobs);
  }
  return {{"sequences", sequences},
          {"prefill_tokens_per_second", outcome.prefill_rate()},
          {"decode_tokens_per_second", outcome.decode_rate()},
          {"steps", outcome.total(&GeneratorStatistics::steps)},
          {"drafted_tokens", outcome.total(&GeneratorStatistics::drafted_tokens)},
          {"accepted_tokens", outcome.total(&GeneratorStatistics::accepted_tokens)},
          {"cached_tokens", outcome.total(&GeneratorStatistics::cached_tokens)},
          {"preemptions", outcome.total(&GeneratorStatistics::preemptions)},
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

// "2", or "2.0" if each prompt has several sequences.
std::string number_of(int64_t place, int64_t n) {
  return n == 1 ? fmt::to_string(place) : fmt::format("{}.{}", place / n, place % n);
}

void report_fresh_seeds(const Outcome& outcome, int64_t n) {
  for (const auto [prompt, sequence] : std::views::enumerate(outcome.sequences)) {
    if (sequence.seed)
      fmt::println(stderr, "Prompt {} was sampled with --seed {}", number_of(prompt, n), *sequence.seed);
  }
}

void require_no_failure(const Outcome& outcome, int64_t n) {
  std::vector<std::string> failures;
  for (const auto [prompt, sequence] : std::views::enumerate(outcome.sequences)) {
    if (sequence.finish != Finish::kFailed && sequence.finish != Finish::kInvalidLogits) continue;
    failures.push_back(fmt::format(
        "prompt {}: after {} new tokens, {}", number_of(prompt, n), sequence.tokens.size(),
        sequence.finish == Finish::kFailed ? sequence.error : "the model's logits are NaN or infinite"));
  }
  if (!failures.empty()) fail(ErrorKind::kInvalidArgument, "{}", fmt::join(failures, "; "));
}

void generate_on(const Rank& rank, const Plan& plan) {
  const Arguments& arguments = rank.arguments;
  GeneratorOptions options = arguments.generator;
  options.session = rank.session_options();
  if (arguments.repeat > 1) options.prefix_cache = false;  // The rate of prefill would mean nothing.
  Generator generator(plan, options);
  if (rank.is_first()) note_unpaged(generator.unpaged_reason());
  for (int turn = 1; turn < arguments.repeat; ++turn) generate_all(generator, arguments, /*streams=*/false);
  const Outcome outcome = generate_all(generator, arguments, rank.is_first() && !arguments.json);
  if (!rank.is_first()) return;
  if (arguments.json) {
    print_json(to_json(outcome));
  } else {
    if (!arguments.request.seed) report_fresh_seeds(outcome, arguments.request.n);
    summarize(outcome);
  }
  std::fflush(stdout);
  require_no_failure(outcome, arguments.request.n);
}

}  // namespace

int generate(const Arguments& arguments) {
  if ((arguments.request.logprobs || arguments.request.prompt_logprobs) && !arguments.json)
    fail(ErrorKind::kInvalidArgument, "log-probabilities are printed only with --json");
  Arguments paged = arguments;
  paged.compile.paged_kv = true;
  for_each_rank(paged, open_plan, generate_on);
  return 0;
}

}  // namespace tilefuse::cli
