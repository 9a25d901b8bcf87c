#include "cli/profile.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <ranges>

#include "cli/display.h"

namespace tilefuse::cli {
namespace {

Dims dims_of(const Plan& plan, std::span<const Tensor> inputs) {
  Dims dims;
  for (const auto [info, tensor] : std::views::zip(plan.inputs(), inputs)) {
    for (const auto [axis, size] : std::views::zip(info.shape, tensor.shape())) {
      if (!axis.size) dims[axis.formula] = size;
    }
  }
  return dims;
}

std::string percent(double share) { return fmt::format("{:.1f}%", 100 * share); }

}  // namespace

Profile::Profile(const Plan& plan, std::span<const Tensor> inputs, std::vector<double> seconds, int threads)
    : report_(plan.report(dims_of(plan, inputs))),
      seconds_(std::move(seconds)),
      limits_(measure_limits(threads, report_.rank_weight_bytes.front() + report_.arena_bytes.value_or(0))),
      bounds_(seconds_.size()) {
  find_bounds();
}

// Steps that may be inlined count with the one that reads them, since only their sum can be timed.
void Profile::find_bounds() {
  const bool weights_fit = report_.rank_weight_bytes.front() <= limits_.cache_size;
  const auto moving = [&](int64_t bytes, bool fits) {
    return static_cast<double>(bytes) / (fits ? limits_.cache_bytes : limits_.memory_bytes);
  };
  double seconds = 0;
  double arithmetic = 0;
  double streaming = 0;
  int64_t activations = 0;
  for (const auto [step, own_seconds, bound] : std::views::zip(report_.steps, seconds_, bounds_)) {
    if (!step.input_bytes || !step.output_bytes || step.device != "cpu" || step.is_collective) continue;
    const int64_t weights = std::min(step.weight_bytes, *step.input_bytes);
    seconds += own_seconds;
    arithmetic += static_cast<double>(step.multiply_adds.value_or(0)) /
                  (step.multiplies_integers ? limits_.integer_multiply_adds : limits_.float_multiply_adds);
    streaming += moving(weights, weights_fit);
    activations +=
        *step.input_bytes - weights + (step.is_inlinable ? -*step.output_bytes : *step.output_bytes);
    if (step.is_inlinable) continue;
    const double traffic = streaming + moving(activations, activations <= limits_.cache_size);
    if (seconds > 0)
      bound = {std::max(arithmetic, traffic) / seconds, arithmetic > traffic ? "arithmetic" : "memory"};
    seconds = arithmetic = streaming = 0;
    activations = 0;
  }
}

void Profile::print() const {
  const double total = std::reduce(seconds_.begin(), seconds_.end());
  Table steps({">step", "op", ">time", ">share", ">of limit", "", "nodes"});
  std::map<std::string, double> by_op;
  for (size_t i = 0; i < seconds_.size(); ++i) {
    const StepReport& step = report_.steps[i];
    const std::optional<Bound>& bound = bounds_[i];
    const std::string op = format_op(step);
    steps.add({fmt::to_string(i), op, format_seconds(seconds_[i]), percent(seconds_[i] / total),
               bound ? fmt::format("{:.0f}%", 100 * bound->share) : "",
               std::string(bound               ? bound->kind
                           : step.is_inlinable ? "with next"
                                               : ""),
               format_nodes(step.nodes)});
    by_op[op] += seconds_[i];
  }
  std::vector<std::pair<std::string, double>> ranked(by_op.begin(), by_op.end());
  std::ranges::sort(ranked, std::greater(), &std::pair<std::string, double>::second);
  Table ops({"op", ">time", ">share"});
  for (const auto& [op, time] : ranked) ops.add({op, format_seconds(time), percent(time / total)});

  for (const Table* table : {&steps, &ops}) {
    table->print();
    fmt::println("");
  }
  fmt::println(
      "  Limits: {:.0f} GFLOP/s, {:.0f} GOP/s in int8, {:.0f} GB/s from L2 and {:.0f} GB/s from beyond",
      2e-9 * limits_.float_multiply_adds, 2e-9 * limits_.integer_multiply_adds, 1e-9 * limits_.cache_bytes,
      1e-9 * limits_.memory_bytes);
}

void Profile::add_to(Json& json) const {
  json["limits"] = {{"float_multiply_adds", limits_.float_multiply_adds},
                    {"integer_multiply_adds", limits_.integer_multiply_adds},
                    {"cache_bytes", limits_.cache_bytes},
                    {"memory_bytes", limits_.memory_bytes}};
  for (const auto [step, seconds, bound] : std::views::zip(report_.steps, seconds_, bounds_)) {
    json["steps"].push_back({{"op", step.op},
                             {"nodes", step.nodes},
                             {"tuned", step.is_tuned},
                             {"median_seconds", seconds},
                             {"multiply_adds", step.multiply_adds ? Json(*step.multiply_adds) : Json()},
                             {"share_of_limit", bound ? Json(bound->share) : Json()},
                             {"limited_by", bound ? Json(bound->kind) : Json()}});
  }
}

}  // namespace tilefuse::cli
