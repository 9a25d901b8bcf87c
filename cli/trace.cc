// Chrome's JSON trace format. A rank is a process, and each of its queues and threads a track.
#include "cli/trace.h"

#include <fmt/ranges.h>

#include <map>

#include "cli/json.h"

namespace tilefuse::cli {
namespace {

using Clock = std::chrono::steady_clock;

// One rank's events, a line each, with commas between them.
std::string format_events(int rank, const PlanReport& report, std::span<const TraceSpan> spans,
                          Clock::time_point origin) {
  std::vector<std::string> lines;
  const auto add = [&](Json event) {
    event["pid"] = rank;
    lines.push_back(format_json(event, /*indent=*/-1));
  };
  const auto microseconds = [](Clock::duration time) {
    return std::chrono::duration<double, std::micro>(time).count();
  };
  add({{"ph", "M"}, {"name", "process_name"}, {"args", {{"name", fmt::format("rank {}", rank)}}}});

  // Perfetto takes a thread's number to be unique in the whole trace, and one equal to a process's as its
  // own.
  constexpr int64_t kTracksOfRank = 100'000;
  std::map<std::string, int64_t> tracks;
  for (const TraceSpan& span : spans) {
    const auto [track, is_new] =
        tracks.try_emplace(span.track, (rank + 1) * kTracksOfRank + std::ssize(tracks));
    if (is_new)
      add({{"ph", "M"}, {"name", "thread_name"}, {"tid", track->second}, {"args", {{"name", span.track}}}});
    const StepReport& step = report.steps[span.step];
    add({{"ph", "X"},
         {"name", span.chunk ? fmt::format("chunk {}", *span.chunk) : step.op},
         {"tid", track->second},
         {"ts", microseconds(span.begin - origin)},
         {"dur", microseconds(span.end - span.begin)},
         {"args", {{"step", span.step}, {"nodes", step.nodes}}}});
  }
  return fmt::to_string(fmt::join(lines, ",\n"));
}

}  // namespace

void run_and_trace(const Rank& rank, const Plan& plan, Session& session, std::span<const Tensor> inputs,
                   std::span<const Tensor> outputs) {
  // Hosts have no clock in common, but leave a barrier at nearly the same time.
  const Communicator& communicator = rank.communicator;
  communicator.barrier("the start of a trace");
  const Clock::time_point origin = Clock::now();
  const std::vector<TraceSpan> spans = session.trace(inputs, outputs);

  const PlanReport report = plan.report({}, communicator.rank());
  std::vector<std::string> events{format_events(communicator.rank(), report, spans, origin)};
  if (!names_rank(rank.given.trace)) {
    events = communicator.all_gather(events.front());
    if (!rank.is_first()) return;
  }
  AtomicFile file(rank.arguments.trace);
  file.write(fmt::format("{}: [\n{}\n]}}\n", kTraceFiles.magic, fmt::join(events, ",\n")));
  file.commit();
}

}  // namespace tilefuse::cli
