#include <algorithm>
#include <chrono>
#include <fstream>
#include <map>
#include <numeric>

#include "cli/display.h"
#include "cli/inputs.h"
#include "cli/json.h"
#include "cli/open_plan.h"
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
std::vector<double> time_calls(double seconds, const std::function<void()>& body) {
  constexpr size_t kFewestCalls = 3;
  constexpr size_t kMostCalls = 200'000;
  std::vector<double> times;
  for (const Stopwatch total;
       times.size() < kFewestCalls || (total.seconds() < seconds && times.size() < kMostCalls);) {
    const Stopwatch call;
    body();
    times.push_back(call.seconds());
  }
  return times;
}

double quantile(std::vector<double> values, double fraction) {
  const auto nth = values.begin() + static_cast<ptrdiff_t>(fraction * static_cast<double>(values.size() - 1));
  std::ranges::nth_element(values, nth);
  return *nth;
}

// getrusage would not do: across exec it keeps the peak of the process that started this one.
int64_t peak_memory_bytes() {
  std::ifstream status("/proc/self/status");
  int64_t kilobytes = 0;
  for (std::string word; status >> word;) {
    if (word == "VmHWM:") status >> kilobytes;
  }
  return kilobytes * 1024;
}

struct Measurements {
  double load = 0;  // From the file to a ready session.
  double first_run = 0;
  std::vector<double> runs;
  int64_t peak_memory = 0;
  std::vector<double> steps;  // The median of each, with --profile.
};

Measurements measure(Session& session, std::span<const Tensor> inputs, const Arguments& arguments) {
  constexpr double kWarmUpShare = 0.2;
  const std::vector<Tensor> outputs = session.allocate_outputs(inputs);
  const auto run_once = [&] { session.run(inputs, outputs); };
  Measurements result;
  const Stopwatch first;
  run_once();
  result.first_run = first.seconds();
  time_calls(kWarmUpShare * arguments.seconds, run_once);
  result.runs = time_calls(arguments.seconds, run_once);
  result.peak_memory = peak_memory_bytes();

  if (arguments.profile) {
    std::vector<std::vector<double>> samples;
    time_calls(arguments.seconds, [&] {
      const std::vector<double> seconds = session.profile(inputs, outputs);
      samples.resize(seconds.size());
      for (size_t i = 0; i < seconds.size(); ++i) samples[i].push_back(seconds[i]);
    });
    for (const std::vector<double>& step : samples) result.steps.push_back(quantile(step, 0.5));
  }
  return result;
}

void print_profile(const PlanReport& report, std::span<const double> seconds) {
  const double total = std::reduce(seconds.begin(), seconds.end());
  const auto share = [&](double part) { return fmt::format("{:.1f}%", 100 * part / total); };
  Table steps({">step", "op", ">time", ">share", "nodes"});
  std::map<std::string, double> by_op;
  for (size_t i = 0; i < seconds.size(); ++i) {
    const StepReport& step = report.steps[i];
    const std::string op = format_op(step);
    steps.add(
        {fmt::to_string(i), op, format_seconds(seconds[i]), share(seconds[i]), format_nodes(step.nodes)});
    by_op[op] += seconds[i];
  }
  std::vector<std::pair<std::string, double>> ranked(by_op.begin(), by_op.end());
  std::ranges::sort(ranked, std::greater(), &std::pair<std::string, double>::second);
  Table ops({"op", ">time", ">share"});
  for (const auto& [op, time] : ranked) ops.add({op, format_seconds(time), share(time)});

  for (const Table* table : {&steps, &ops}) {
    table->print();
    fmt::println("");
  }
}

void print_text(const Plan& plan, const Measurements& measured) {
  if (!measured.steps.empty()) print_profile(plan.report(), measured.steps);
  const auto at = [&](double fraction) { return format_seconds(quantile(measured.runs, fraction)); };
  fmt::println("  {} a run (median of {}; 10% under {}, 90% under {}), on {}", at(0.5), measured.runs.size(),
               at(0.1), at(0.9), instruction_set());
  fmt::println("  {} to a ready session, {} for the first run, {} of memory at the peak",
               format_seconds(measured.load), format_seconds(measured.first_run),
               format_bytes(measured.peak_memory));
}

Json to_json(const Plan& plan, const Measurements& measured) {
  Json json{{"median_seconds", quantile(measured.runs, 0.5)},
            {"p10_seconds", quantile(measured.runs, 0.1)},
            {"p90_seconds", quantile(measured.runs, 0.9)},
            {"runs", measured.runs.size()},
            {"load_seconds", measured.load},
            {"first_run_seconds", measured.first_run},
            {"peak_memory_bytes", measured.peak_memory},
            {"instruction_set", instruction_set()}};
  const PlanReport report = plan.report();
  for (size_t i = 0; i < measured.steps.size(); ++i) {
    json["steps"].push_back({{"op", report.steps[i].op},
                             {"nodes", report.steps[i].nodes},
                             {"median_seconds", measured.steps[i]}});
  }
  return json;
}

}  // namespace

int bench(const Arguments& arguments) {
  const Stopwatch loading;
  const Plan plan = open_plan(arguments);
  Session session(plan, {.threads = arguments.threads});
  const double load_seconds = loading.seconds();

  const std::vector<Tensor> inputs = make_up_the_rest(read_inputs(arguments.inputs, plan.inputs()),
                                                      plan.inputs(), arguments.dims, /*batch=*/1);
  Measurements measured = measure(session, inputs, arguments);
  measured.load = load_seconds;
  arguments.json ? print_json(to_json(plan, measured)) : print_text(plan, measured);
  return 0;
}

}  // namespace tilefuse::cli
