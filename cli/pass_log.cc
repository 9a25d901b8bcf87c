#include "cli/pass_log.h"

#include <algorithm>

#include "cli/display.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::cli {

void PassLog::add(const PassReport& report) {
  auto total = std::ranges::find_if(
      totals_, [&](const Total& one) { return one.stage == report.stage && one.pass == report.pass; });
  if (total == totals_.end())
    total = totals_.insert(total, {std::string(report.stage), std::string(report.pass)});
  ++total->runs;
  total->seconds += report.seconds;
  if (std::ranges::contains(printed_, report.pass))
    fmt::println("# After {}{}\n{}", report.pass,
                 report.pass == report.stage ? "" : fmt::format(", in {}", report.stage), report.graph());
}

void PassLog::check_names() const {
  std::vector<std::string> names;
  for (const Total& total : totals_) {
    if (!std::ranges::contains(names, total.pass)) names.push_back(total.pass);
  }
  for (const std::string& name : printed_) {
    if (std::ranges::contains(names, name)) continue;
    fail(ErrorKind::kInvalidArgument, "no pass named {} ran; those that did are {}", quote(name),
         quote_list(names, names.size()));
  }
}

void PassLog::print_times() const {
  Table table({"stage", "pass", ">runs", ">ms"});
  for (const auto& [stage, pass, runs, seconds] : totals_)
    table.add({stage, pass, fmt::to_string(runs), fmt::format("{:.2f}", seconds * 1e3)});
  table.print();
}

}  // namespace tilefuse::cli
