#include <algorithm>
#include <chrono>
#include <cmath>

#include "cli/display.h"
#include "cli/inputs.h"
#include "cli/json.h"
#include "cli/open_plan.h"
#include "cli/process.h"
#include "cli/profile.h"
#include "support/text.h"
#include "tilefuse/session.h"
#include "tilefuse/version.h"

namespace tilefuse::cli {
namespace {

class Stopwatch {
 public:
  double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// Calls `body` for about `seconds`, and at least a few times. Gives the time of each call.
// All ranks must make as many calls, so they go in batches, whose sizes the first rank tells the others.
std::vector<double> time_calls(const Rank& rank, double seconds, const std::function<void()>& body) {
  constexpr int kFewestCalls = 3;
  constexpr double kMostCalls = 200'000;
  std::vector<double> times;
  const Stopwatch total;
  for (int batch = kFewestCalls; batch > 0;) {
    for (; batch > 0; --batch) {
      const Stopwatch call;
      body();
      times.push_back(call.seconds());
    }
    const auto made = static_cast<double>(times.size());
    const double wanted = std::min({std::ceil(made * seconds / total.seconds()), 2 * made, kMostCalls});
    batch = std::stoi(rank.communicator.all_gather(fmt::to_string(static_cast<int>(wanted - made))).front());
  }
  return times;
}

double quantile(std::vector<double> values, double fraction) {
  const auto nth = values.begin() + static_cast<ptrdiff_t>(fraction * static_cast<double>(values.size() - 1));
  std::ranges::nth_element(values, nth);
  return *nth;
}

struct Measurements {
  int ranks = 1;
  double load = 0;  // From the file to a ready session.
  double first_run = 0;
  std::vector<double> runs;
  int64_t peak_memory = 0;
  std::optional<Profile> profile{};
};

Measurements measure(const Plan& plan, Session& session, std::span<const Tensor> inputs, const Rank& rank) {
  const Arguments& arguments = rank.arguments;
  constexpr double kWarmUpShare = 0.2;
  const std::vector<Tensor> outputs = session.allocate_outputs(inputs);
  const std::optional<Capture> capture =
      arguments.replay ? std::optional(session.capture(inputs, outputs)) : std::nullopt;
  const auto run_once = [&] { capture ? capture->replay() : session.run(inputs, outputs); };
  Measurements result{.ranks = rank.communicator.size()};
  const Stopwatch first;
  run_once();
  result.first_run = first.seconds();
  time_calls(rank, kWarmUpShare * arguments.seconds, run_once);
  result.runs = time_calls(rank, arguments.seconds, run_once);
  result.peak_memory = peak_memory_bytes();

  if (arguments.profile) {
    std::vector<std::vector<double>> samples;
    time_calls(rank, arguments.seconds, [&] {
      const std::vector<double> seconds = session.profile(inputs, outputs);
      samples.resize(seconds.size());
      for (size_t i = 0; i < seconds.size(); ++i) samples[i].push_back(seconds[i]);
    });
    std::vector<double> medians;
    for (const std::vector<double>& step : samples) medians.push_back(quantile(step, 0.5));
    if (rank.is_first()) result.profile.emplace(plan, inputs, std::move(medians), arguments.threads);
  }
  return result;
}

// The GPU's target if any step runs there, and else the CPU's instruction set.
std::string processor_of(const Plan& plan) {
  const PlanReport report = plan.report();
  for (const StepReport& step : report.steps) {
    if (step.device != "cpu") return step.device;
  }
  return std::string(instruction_set());
}

void print_text(const Plan& plan, const Measurements& measured) {
  if (measured.profile) measured.profile->print();
  const auto at = [&](double fraction) { return format_seconds(quantile(measured.runs, fraction)); };
  fmt::println("  {} a run (median of {}; 10% under {}, 90% under {}), on {}{}", at(0.5),
               measured.runs.size(), at(0.1), at(0.9), processor_of(plan),
               measured.ranks > 1 ? fmt::format(" and {} ranks", measured.ranks) : "");
  fmt::println("  {} to a ready session, {} for the first run, {} of memory at the peak",
               format_seconds(measured.load), format_seconds(measured.first_run),
               format_bytes(measured.peak_memory));
}

Json to_json(const Measurements& measured) {
  Json json{{"median_seconds", quantile(measured.runs, 0.5)},
            {"p10_seconds", quantile(measured.runs, 0.1)},
            {"p90_seconds", quantile(measured.runs, 0.9)},
            {"runs", measured.runs.size()},
            {"ranks", measured.ranks},
            {"load_seconds", measured.load},
            {"first_run_seconds", measured.first_run},
            {"peak_memory_bytes", measured.peak_memory},
            {"instruction_set", instruction_set()}};
  if (measured.profile) measured.profile->add_to(json);
  return json;
}

}  // namespace

int bench(const Arguments& arguments) {
  const Stopwatch loading;
  for_each_rank(arguments, open_plan, [&](const Rank& rank, const Plan& plan) {
    Session session(plan, rank.session_options());
    const double load_seconds = loading.seconds();
    Measurements measured = measure(plan, session, read_or_make_up_inputs(rank, plan, /*batch=*/1), rank);
    measured.load = load_seconds;
    if (rank.is_first()) arguments.json ? print_json(to_json(measured)) : print_text(plan, measured);
  });
  return 0;
}

}  // namespace tilefuse::cli
