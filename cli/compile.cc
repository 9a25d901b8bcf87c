#include <algorithm>
#include <map>

#include "cli/display.h"
#include "cli/open_plan.h"
#include "cli/pass_log.h"
#include "cli/quantization.h"
#include "support/atomic_file.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::cli {
namespace {

void explain(std::span<const Remark> remarks) {
  if (remarks.empty()) fmt::println("Nothing was fused, and nothing came near.");
  for (const bool fused : {true, false}) {
    const auto in_section = [&](const Remark& remark) { return remark.obstacle.empty() == fused; };
    if (std::ranges::any_of(remarks, in_section)) fmt::println("{}:", fused ? "Fused" : "Not fused");
    for (const Remark& remark : remarks) {
      if (!in_section(remark)) continue;
      fmt::println("  {}: {}", remark.fusion, quote_list(remark.nodes, remark.nodes.size()));
      if (!fused) fmt::println("    because {}", remark.obstacle);
    }
  }
}

void report_sharding(const PlanReport& report, std::span<const ReplicatedLayer> layers) {
  const auto [least, most] = std::ranges::minmax(report.rank_weight_bytes);
  const size_t ranks = report.rank_weight_bytes.size();
  if (const auto collectives = std::ranges::count(report.steps, true, &StepReport::is_collective);
      collectives > 0) {
    fmt::println(
        "Sharded over {} ranks, which each read {} of the weights, with {} collective{} in a run.", ranks,
        least == most ? format_bytes(most) : fmt::format("{} to {}", format_bytes(least), format_bytes(most)),
        collectives, collectives == 1 ? "" : "s");
  } else {
    fmt::println("Nothing could be sharded, so each of the {} ranks runs the whole model.", ranks);
  }
  fmt::println("Replicated: any norms, residuals and other light steps{}", layers.empty() ? "." : ", and");
  std::map<std::string, ReplicatedLayer> by_reason;
  for (const auto& [nodes, weight_bytes, reason] : layers) {
    ReplicatedLayer& group = by_reason[reason];
    group.nodes.insert(group.nodes.end(), nodes.begin(), nodes.end());
    group.weight_bytes += weight_bytes;
  }
  for (const auto& [reason, group] : by_reason) {
    const int64_t bytes = group.weight_bytes;
    fmt::println("  {}{}\n    because {}", quote_list(group.nodes, 4),
                 bytes > 0 ? fmt::format(", with {} of weights", format_bytes(bytes)) : "", reason);
  }
}

}  // namespace

int compile(const Arguments& arguments) {
  if (is_meant_as_plan(arguments.file)) {
    fail(ErrorKind::kInvalidArgument, "{} is a plan already, not an ONNX model",
         quote(arguments.file.string()));
  }
  // Saving checks this too, but compiling may take long.
  check_replaceable(arguments.output, kPlanFiles, {});

  std::vector<Remark> remarks;
  std::vector<ReplicatedLayer> replicated;
  std::string graph;
  CompileOptions options = arguments.compile;
  options.model.dims = arguments.dims;
  if (arguments.explain) options.on_remark = [&](const Remark& remark) { remarks.push_back(remark); };
  if (arguments.print_ir)
    options.on_graph = [&](std::string_view text) {
      graph += graph.empty() ? text : fmt::format("\n{}", text);
    };
  PassLog log(arguments.print_after);
  if (arguments.time_passes || !arguments.print_after.empty())
    options.on_pass = std::bind_front(&PassLog::add, &log);
  options.on_replicated = [&](const ReplicatedLayer& layer) { replicated.push_back(layer); };
  const Plan plan = [&] {
    try {
      return compile_with_progress(arguments.file, options);
    } catch (const Error&) {
      // A fusion that was missed is often why a later stage fails.
      if (arguments.explain) explain(remarks);
      throw;
    }
  }();
  log.check_names();
  plan.save(arguments.output);

  fmt::print("{}", graph);
  if (arguments.time_passes) log.print_times();
  if (arguments.explain) explain(remarks);
  if (!options.quantize.format.empty())
    print_quantization(options.quantize.format, plan.model().quantization);
  if (const std::optional<DecoderInfo>& decoder = plan.model().decoder) note_unpaged(decoder->unpaged_reason);
  const PlanReport report = plan.report();
  if (plan.ranks() > 1) report_sharding(report, replicated);
  fmt::println("Wrote {}: {} step{}, {} of weights", printable(arguments.output.string()),
               report.steps.size(), report.steps.size() == 1 ? "" : "s", format_bytes(report.weight_bytes));
  return 0;
}

}  // namespace tilefuse::cli
